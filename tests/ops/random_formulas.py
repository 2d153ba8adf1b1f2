"""Draws functions of a value, a row and a column, as source text, and runs them on tilec's scalars and on torch's."""

import math
import random

import numpy as np
import torch
import torch.nn.functional as F

import tilec
import tilec.language as T
from tests.ops.support import DEVICE
from tilec.interpreter import interpret
from tilec.ops.kernels.formula import Formula, captured_types
from tilec.ops.recording import record
from tilec.ops.tensors import described, dtype_name

ROWS, COLUMNS, LENGTH = 4, 32, 7
PLAIN = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 3.0, 0.5, -0.5, 1.5, 2.5, -3.5, 0.25, 7.0, 0.1, -0.3, 33.0]
EXTREME = [math.inf, -math.inf, math.nan, 1e30, -1e30, 1e-40, 1e-20, 65520.0, 123456.7, 2.0**24 + 2]
INTEGER_TYPES = ["int8", "uint8", "int16", "int32", "int64"]
FLOAT_TYPES = ["float16", "bfloat16", "float32", "float64"]
NUMBERS = {
    "f": ["0.0", "1", "-1", "2", "0.5", "-1.5", "3", "33.0", "0.25"],
    "i": ["1", "2", "3", "-1", "-3", "7", "64", "100"],
}
# A field is a float, an integer or a bool; in capitals, a Python number. These round correctly, or not at all.
EXACT = {
    "f": """{f} + {f}; {f} - {f}; {f} * {f}; {f} / {f}; {f} + {i}; {i} - {f}; {f} * {b}; {f} * {F}; {F} - {f};
        {f} / {F}; {F} / {f}; {i} / {i}; {i} / 33; {i} * 0.5; {b} * 1.5; {b} / {i}; -{f}; abs({f}); +{f};
        {w} // {m}; {w} // 0.1; {w} % {m}; {w} % -1.5; half % {m}; torch.fmod({w}, {m}); {i} // 1.5;
        torch.div({w}, {m}, rounding_mode="floor"); {w}.div(0.7, rounding_mode="trunc"); {f}.reciprocal();
        {f} ** 2; {f} ** 2.0; {w} ** 3; {f} ** -1; {w} ** -2; {f} ** 0; {f} ** 1; {i} ** 2.0; {f}.square();
        {f}.floor(); {f}.ceil(); {f}.trunc(); {f}.round(); {f}.sign(); F.relu({f}); F.leaky_relu({f}, 0.25);
        torch.maximum({f}, {f}); torch.minimum({f}, {i}); torch.max({f}, {f}); torch.fmax({f}, {f}); {f}.fmin({f});
        {f}.clamp(min={F}); {f}.clamp(max={F}); {f}.clamp({F}, {F}); {f}.clamp({f}, {f}); {f}.clamp_min({f});
        {f}.clamp(max={f}); {i}.clamp(-0.5, 2.5); torch.where({b}, {f}, {f}); torch.where({b}, {F}, {f});
        torch.where({b}, {i}, 0.5); {f}.where({b}, {f}); {f}.masked_fill({b}, {F}); torch.full_like({f}, 0.1);
        torch.add({w}, {w}, alpha=2); {w}.sub({w}, alpha=-0.5); {f}.detach(); ({w} * 2).add_({f});
        {f}.half(); {f}.bfloat16(); {f}.float(); {f}.double(); {i}.float(); {i}.type_as({f}); {b}.to({f});
        {i}.to(dtype=torch.bfloat16); {f}.to({i}.device, torch.float16); {table}[{k}]; matrix[{k}, {k}];
        matrix[-2, {k}]; {f} * half; half - {f}; {i} * half; half ** 2 / {f}""",
    "i": """{i} + {i}; {i} - {i}; {i} * {i}; {i} + {I}; {I} - {i}; {i} * {I}; {i} + {b}; {b} * {I}; -{i}; abs({i});
        {i} * 1103515245; {i}.long() * 6364136223846793005; {i}.int() * 65537 + 2147483647; {i} - 300;
        {i} // {I}; {i} % {I}; {i} // {d}; {i} % {d}; 100 // {d}; -100 % {d}; torch.fmod({i}, {e}); {i}.fmod(-3);
        torch.div({i}, {e}, rounding_mode="trunc"); {i}.div({I}, rounding_mode="floor"); {i} ** 2; {i} ** 5;
        2 ** ({i} % 70); {i} ** ({i} % 5); {i}.long() ** ({i} % 5 - 2); {i} & {i}; {i} | {i}; {i} ^ {i}; {i} & {I};
        {I} | {i}; {i} ^ {b}; ~{i}; {i} << 3; {i} << 40; {i} >> 2; {i} >> 33; {i} << {i}; {i} >> {i}; 1 << {i};
        {i} << ({i} & 7); {i}.sign(); {i}.floor(); F.relu({i}); torch.maximum({i}, {i}); torch.minimum({i}, {b});
        {i}.clamp(2, 9); {i}.clamp(min={i}); torch.where({b}, {i}, {i}); torch.where({b}, {i}, 5);
        {i}.masked_fill({b}, 2.5); torch.sub({i}, {i}, alpha=3); {i}.int(); {i}.long(); {i}.short(); {i}.char();
        {i}.byte(); {b}.int(); {b}.long(); {small}.long(); {small}.int(); {small}.to(torch.int8); {ints}[{k}];
        {i} + big; {i} * big; big - {i}.int()""",
    "b": """{f} < {f}; {f} <= {f}; {f} == {f}; {f} != {f}; {f} > {F}; {f} >= {F}; {f} == 0.1; {f} > {i}; {i} < 2.5;
        {i} < {i}; {i} >= {i}; {i} == {i}; {i} != {I}; {i} <= {I}; {i} > 300; {i} < 2**32 + 5; big > {i}; {b} < {b};
        {b} & {b}; {b} | {b}; {b} ^ {b}; ~{b}; {b} + {b}; {b} * {b}; {b} == {b}; {b} + True; {b} & False;
        torch.maximum({b}, {b}); torch.where({b}, {b}, {b}); torch.logical_and({i}, {f}); {f}.logical_not();
        torch.logical_xor({b}, {i}); {i}.logical_or({b}); {f}.bool(); {i}.to(torch.bool); {f}.isnan(); {f}.isinf();
        {f}.isfinite(); flags[{k}]""",
}
# These come last, so that no error of theirs decides anything.
ROUNDED = """{w}.exp(); {w}.exp2(); {w}.log(); {w}.log2(); {w}.log10(); {w}.log1p(); {w}.sqrt(); {w}.rsqrt(); {w}.sin();
    {w}.cos(); {w}.atan(); {w}.tan(); {w}.tanh(); {w}.sigmoid(); {w}.erf(); {i}.sin(); {i}.sqrt(); F.silu({w});
    F.gelu({finite}); F.gelu({finite}, approximate="tanh"); {w} ** {w}; {w} ** 0.5; {w} ** -0.5; {w} ** 4.0; {w} ** 1.5;
    {w} ** -3; 2 ** {w}; 0.5 ** {w}; {w} ** {i}; {w} / 30; 30 * torch.tanh({w} / 30); 1e6 * torch.tanh({w} / 1e6)"""
DERIVED = {
    "w": "{f}.float()",  # in 16 bits, torch's own devices round these at different places
    "m": "(({w} * 64).round() / 64)",  # on the CPU, torch's remainder is NaN if the quotient overflows
    "finite": "{f}.float().clamp(-1e4, 1e4)",
    "small": "torch.where({b}, 1.5, x).clamp(-100, 100).masked_fill(x.isnan(), 0)",
    "d": "({i} | 1)",
    "e": "({i} * 4 + 1)",  # never -1, by which torch's truncating division of the lowest integer ends the process
    "k": f"({{i}}.long() % {2 * LENGTH} - {LENGTH})",
}


def _forms(text):
    return [form.strip() for form in text.split(";")]


class _Drawing:
    """Fills a form's fields with earlier values, or with new ones."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines = []
        self.names = {"f": ["x", "x"], "i": ["i", "j", "(i - j)"], "b": ["(j % 3 == 0)"]}
        self.left = self.random.randint(1, 7)

    def __getitem__(self, field):
        choose = self.random.choice
        if field in DERIVED:
            return DERIVED[field].format_map(self)
        if field in ("table", "ints"):
            return choose(FLOAT_TYPES if field == "table" else INTEGER_TYPES)
        if field.isupper():
            return f"({choose(NUMBERS[field.lower()])})"
        if self.left > 0 and self.random.random() < 0.75:
            self.left -= 1
            self.names[field].append(self.named(choose(_forms(EXACT[field]))))
            return self.names[field][-1]
        if field != "b" and self.random.random() < 0.3:
            return f"{self['table' if field == 'f' else 'ints']}[j % {LENGTH}]"
        return choose(self.names[field])

    def named(self, form):
        value = form.format_map(self)
        if "{f}" in form and any(word in form for word in ("max", "min", "clamp", "relu")):
            value += " + 0"  # torch's own devices differ in which of two zeros they pick
        self.lines.append(f"v{len(self.lines)} = {value}")
        return f"v{len(self.lines) - 1}"


def draw(seed):
    """The source of `formula(x, i, j)`, and whether its result must have torch's very bits."""
    drawing = _Drawing(seed)
    kind = drawing.random.choice("fffiibrr")
    if kind == "r":
        result = drawing.named(drawing.random.choice(_forms(ROUNDED)))
    else:
        result = drawing.named(drawing.random.choice(_forms(EXACT[kind])))
    # A clamp makes every step before it exact, and a remainder shows all the bits of an integer.
    result = {"f": f"{result}.clamp(min=-math.inf)", "i": f"{result}.long() % 1000003"}.get(kind, result)
    return "\n    ".join(["def formula(x, i, j):", *drawing.lines, f"return {result}"]), kind != "r"


def data(seed, is_extreme):
    """The values, the first row, and the tensors that a formula may read."""
    rng = np.random.default_rng(seed)
    floats = PLAIN + EXTREME if is_extreme else PLAIN
    tensors = {name: torch.tensor(rng.choice(floats, LENGTH)).to(getattr(torch, name)) for name in FLOAT_TYPES}
    for name in INTEGER_TYPES:
        limits = torch.iinfo(getattr(torch, name))
        values = [0, 1, 2, 5, 31, 64, limits.max, limits.max - 1, limits.min + 1, max(limits.min, -1), limits.min // 3]
        tensors[name] = torch.tensor([values[n] for n in rng.integers(len(values), size=LENGTH)]).to(
            getattr(torch, name)
        )
    tensors["matrix"] = torch.tensor(rng.choice(floats, (LENGTH, LENGTH))).float().T
    tensors["flags"] = torch.tensor(rng.random(LENGTH) < 0.5)
    tensors |= {"half": torch.tensor(0.5), "big": torch.tensor(2**33 + 3)}
    x = torch.tensor(rng.choice(floats, (ROWS, COLUMNS))).float()
    return x, int(rng.choice([0, 0, 250, 46340, 2**29 - ROWS])), tensors


def function_of(source, tensors):
    names = {"torch": torch, "F": F, "math": math, **tensors}
    exec(source, names)
    return names["formula"]


def by_torch(function, x, top):
    i, j = torch.meshgrid(top + torch.arange(x.shape[0]), torch.arange(x.shape[1]), indexing="ij")
    return function(x, i, j).float().expand(x.shape)


def program_of(texts, captured, learned, is_score):
    """Each formula of each element, and its gradients, under fast math."""
    sum_types = captured_types([("float32", captured[slot].dim()) for slot in learned], "sum")
    Results = T.Tensor((len(texts), ROWS, COLUMNS), "float32")

    @T.prim_func
    def formulas(
        X: T.Tensor((ROWS, COLUMNS), "float32"), Out: Results, Slopes: Results, top: T.int32,
        *Tensors: (*captured_types(described(captured)), *sum_types),
    ):  # fmt: skip
        T.annotate_pass_configs({"tl.enable_fast_math": True})
        sums = dict(zip(learned, Tensors[len(captured) :], strict=True))
        with T.Kernel(1, threads=ROWS * COLUMNS):
            for i, j in T.Parallel(ROWS, COLUMNS):
                for n, text in enumerate(texts):
                    formula = Formula(text, Tensors, is_score)
                    Out[n, i, j] = formula(X[i, j], top + i, j)
                    Slopes[n, i, j] = formula.backward(1.0, (X[i, j], top + i, j), sums)

    return formulas


def by_tilec(functions, x, top, is_built=False, is_score=False):
    """The functions' values and slopes, and the gradient of their sum for each captured tensor that requires one."""
    captured = []
    texts = [record(function, 1, 2, captured) for function in functions]
    learned = [slot for slot, tensor in enumerate(captured) if tensor.requires_grad]
    program = program_of(texts, captured, learned, is_score)
    device = DEVICE if is_built else "cpu"
    out, slopes = torch.full((2, len(texts), ROWS, COLUMNS), -123.0, device=device)
    sums = [torch.zeros(captured[slot].shape, device=device) for slot in learned]
    args = [x.detach().to(device), out, slopes, top, *(tensor.detach().to(device) for tensor in captured), *sums]
    if is_built:
        tilec.compile(program, target=None if device == "cuda" else "sm_90a")(*args)
    else:
        interpret(program.program, [_array(arg) if torch.is_tensor(arg) else arg for arg in args])
    return out.cpu(), slopes.cpu(), {captured[slot]: total.cpu() for slot, total in zip(learned, sums, strict=True)}


def _array(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(T.dtype(dtype_name(tensor)).as_numpy())
    return tensor.numpy()

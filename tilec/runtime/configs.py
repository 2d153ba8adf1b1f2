"""`pass_configs` and `compile_flags`, and the compiler options that they stand for."""

from __future__ import annotations

import dataclasses
import enum
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from tilec.errors import Loc, ProgramError, did_you_mean
from tilec.ir.program import Program
from tilec.options import CLUSTER_SIZES, Options


class PassConfigKey(enum.StrEnum):
    """TileLang's keys for `pass_configs`. tilec's own are strings: "tilec." and the name of a speed option."""

    TL_ENABLE_FAST_MATH = "tl.enable_fast_math"
    TL_DISABLE_FAST_MATH = "tl.disable_fast_math"
    TL_DISABLE_WARP_SPECIALIZED = "tl.disable_warp_specialized"
    TL_DISABLE_TMA_LOWER = "tl.disable_tma_lower"
    TL_DISABLE_WGMMA = "tl.disable_wgmma"
    TL_DISABLE_THREAD_STORAGE_SYNC = "tl.disable_thread_storage_sync"
    TL_DEVICE_COMPILE_FLAGS = "tl.device_compile_flags"
    TL_PTXAS_REGISTER_USAGE_LEVEL = "tl.ptxas_register_usage_level"

    # The rest steer passes that tilec does not have. They are accepted, and a remark says that they did nothing.
    TL_DISABLE_SAFE_MEMORY_ACCESS = "tl.disable_safe_memory_legalize"
    TL_DISABLE_DATA_RACE_CHECK = "tl.disable_data_race_check"
    TL_DISABLE_BUFFER_INIT_CHECK = "tl.disable_buffer_init_check"
    TL_DISABLE_OUT_OF_BOUND_WARNING = "tl.disable_out_of_bound_warning"
    TL_DISABLE_VECTORIZE_256 = "tl.disable_vectorize_256"
    TL_DISABLE_SHUFFLE_ELECT = "tl.disable_shuffle_elect"
    TL_DISABLE_LOOP_UNSWITCHING = "tl.disable_loop_unswitching"
    TL_DISABLE_SHARED_MEMORY_REUSE = "tl.disable_shared_memory_reuse"
    TL_ENABLE_ASYNC_COPY = "tl.enable_async_copy"
    TL_ENABLE_AGGRESSIVE_SHARED_MEMORY_MERGE = "tl.enable_aggressive_shared_memory_merge"
    TL_ENABLE_LOWER_LDGSTG = "tl.enable_lower_ldgstg"
    TL_ENABLE_LOWER_LDGSTG_PREDICATED = "tl.enable_lower_ldgstg_predicated"
    TL_ENABLE_PTXAS_VERBOSE_OUTPUT = "tl.enable_ptxas_verbose_output"
    TL_ENABLE_DUMP_IR = "tl.enable_dump_ir"
    TL_CONFIG_INDEX_BITWIDTH = "tl.config_index_bitwidth"
    TL_FORCE_LET_INLINE = "tl.force_let_inline"
    TL_REDUCER_FORCE_BASELINE = "tl.reducer_force_baseline"
    TL_EMIT_LINE_DIRECTIVES = "tl.emit_line_directives"
    TL_STORAGE_REWRITE_DETECT_INPLACE = "tl.storage_rewrite_detect_inplace"
    TL_SIMPLIFY = "tl.Simplify"
    TL_SIMPLIFY_TRANSITIVELY_PROVE_INEQUALITIES = "transitively_prove_inequalities"
    TL_SIMPLIFY_CONVERT_BOOLEAN_TO_AND_OF_ORS = "convert_boolean_to_and_of_ors"
    TL_SIMPLIFY_APPLY_CONSTRAINTS_TO_BOOLEAN_BRANCHES = "apply_constraints_to_boolean_branches"
    TL_SIMPLIFY_PROPAGATE_KNOWNS_TO_PROVE_CONDITIONAL = "propagate_knowns_to_prove_conditional"
    TL_SIMPLIFY_PROPAGATE_KNOWNS_TO_SIMPLIFY_EXPRESSIONS = "propagate_knowns_to_simplify_expressions"
    TL_SIMPLIFY_ENABLE_LET_INLINE = "enable_simplify_let_inline"
    TL_DEBUG_MERGE_SHARED_MEMORY_ALLOCATIONS = "tl.debug_merge_shared_memory_allocations"
    TL_LAYOUT_VISUALIZATION_ENABLE = "tl.layout_visualization_enable"
    TL_LAYOUT_VISUALIZATION_FORMATS = "tl.layout_visualization_formats"
    ARITH_Z3_RLIMIT = "arith.z3_rlimit"
    TL_DISABLE_PRELOWER_SEMANTIC_CHECK = "tl.disable_prelower_semantic_check"
    TL_ENABLE_AUTO_SCHEDULE = "tl.enable_auto_schedule"
    TL_ENABLE_AUTO_WARP_SPECIALIZATION = "tl.enable_auto_warp_specialization"
    TL_CUDA_COMPILER = "tl.cuda_compiler"
    TL_ENABLE_REDUCER_PLAN_VERBOSE = "tl.enable_reducer_plan_verbose"
    TL_LAYOUT_COST_MODEL = "tl.layout_cost_model"
    TL_ENABLE_FP32X2_REDUCTION = "tl.enable_fp32x2_reduction"
    TL_ENABLE_VECTORIZE_PLANNER_VERBOSE = "tl.enable_vectorize_planner_verbose"
    TL_LOOP_UNSWITCHING_ALLOW_NON_TRIVIAL_ELSE = "tl.loop_unswitching_allow_non_trivial_else"
    TL_IF_STMT_BINDING_INLINE_REPLAYABLE_BINDS = "tl.if_stmt_binding_inline_replayable_binds"
    TL_CPU_PARALLEL = "tl.cpu_parallel"
    TL_CPU_PARALLEL_MIN_TRIP = "tl.cpu_parallel_min_trip"
    TL_AST_PRINT_ENABLE = "tl.ast_print_enable"
    CUDA_KERNELS_OUTPUT_DIR = "cuda.kernels_output_dir"
    TL_DUMP_IR_DIR = "tl.dump_ir_path"
    TL_PASS_PROFILE = "tl.pass_profile"
    TL_PASS_PROFILE_THRESHOLD_MS = "tl.pass_profile_threshold_ms"
    TIR_ENABLE_EQUIV_TERMS_IN_CSE = "tir.enable_equiv_terms_in_cse_tir"
    TIR_DISABLE_CSE = "tirx.disable_cse_tir"
    TIR_SIMPLIFY = "tirx.Simplify"
    TIR_DISABLE_STORAGE_REWRITE = "tirx.disable_storage_rewrite"
    TIR_DISABLE_VECTORIZE = "tirx.disable_vectorize"
    TIR_USE_ASYNC_COPY = "tirx.use_async_copy"
    TIR_ENABLE_DEBUG = "tirx.enable_debug"
    TIR_MERGE_STATIC_SMEM = "tirx.merge_static_smem"
    TIR_ADD_LOWER_PASS = "tirx.add_lower_pass"
    TIR_NOALIAS = "tirx.noalias"


# The key, the field that it sets, and the value that the field gets when the key is true.
_SWITCHES: dict[str, tuple[str, bool]] = {
    PassConfigKey.TL_ENABLE_FAST_MATH: ("fast_math", True),
    PassConfigKey.TL_DISABLE_FAST_MATH: ("fast_math", False),
    PassConfigKey.TL_DISABLE_WARP_SPECIALIZED: ("warp_specialize", False),
    PassConfigKey.TL_DISABLE_TMA_LOWER: ("tma", False),
    PassConfigKey.TL_DISABLE_WGMMA: ("wgmma", False),
    PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: ("insert_barriers", False),
}
_NOT_SPEED = ("fast_math", "insert_barriers", "compile_flags", "ignored")
_SPEED = {f"tilec.{field.name}": field for field in dataclasses.fields(Options) if field.name not in _NOT_SPEED}
SPEED_OPTIONS = tuple(field.name for field in _SPEED.values())
_TILELANG_KEYS = frozenset(map(str, PassConfigKey))

Flags = str | Sequence[str] | None


def make_options(
    program: Program, pass_configs: Mapping[str, object] | None, compile_flags: Flags, max_sms: int | None = None
) -> Options:
    """The caller's configs win over the program's own, and the caller's flags come last."""
    loc = program.loc
    if not isinstance(pass_configs, Mapping | None):
        raise ProgramError(f"pass_configs must be a dict, not {pass_configs!r}", loc)
    fields: dict[str, Any] = {}
    flags: dict[str, list[str]] = {}
    ignored: dict[str, None] = {}
    for spelling, value in [*program.pass_configs.items(), *(pass_configs or {}).items()]:
        key = str(spelling)
        if key in _SWITCHES:
            name, when_true = _SWITCHES[key]
            fields[name] = _truth(key, value, loc) == when_true
        elif key in _SPEED:
            fields[_SPEED[key].name] = _setting(_SPEED[key], key, value, loc)
        elif key == PassConfigKey.TL_DEVICE_COMPILE_FLAGS:
            flags[key] = _words(value, loc)
        elif key == PassConfigKey.TL_PTXAS_REGISTER_USAGE_LEVEL:
            if value not in range(11):
                raise ProgramError(f"the pass config {key!r} takes a number from 0 to 10, not {value!r}", loc)
            flags[key] = [f"--ptxas-options=--register-usage-level={value}"]
        elif key in _TILELANG_KEYS or key.startswith(("tir.", "tirx.", "tl.debug_")):
            ignored[key] = None
        else:
            guess = did_you_mean(key, [*_TILELANG_KEYS, *_SPEED], repr, most=1)
            advice = guess or f"Use a tilec.PassConfigKey, or {', '.join(_SPEED)}."
            raise ProgramError(f"unknown pass config {key!r}", loc, advice)
    if max_sms is not None:
        fields["max_sms"] = _setting(_SPEED["tilec.max_sms"], "max_sms", max_sms, loc)
    words = [_words(program.compile_flags, loc), *(flags[key] for key in sorted(flags)), _words(compile_flags, loc)]
    return Options(**fields, compile_flags=tuple(word for part in words for word in part), ignored=tuple(ignored))


def _truth(key: str, value: object, loc: Loc) -> bool:
    if value not in (True, False):
        raise ProgramError(f"the pass config {key!r} takes True or False, not {value!r}", loc)
    return bool(value)


def _setting(field: dataclasses.Field[object], key: str, value: object, loc: Loc) -> object:
    kinds = str(field.type).split(" | ")
    if value is None and "None" in kinds:  # the compiler's own rule
        return None
    if "bool" in kinds:
        return _truth(key, value, loc)
    if type(value) is not int or value < 1:
        raise ProgramError(f"{key!r} takes a whole number from 1 up, not {value!r}", loc)
    if field.name == "cluster_size" and value not in CLUSTER_SIZES:
        raise ProgramError(f"{key!r} takes one of {CLUSTER_SIZES}, not {value}", loc)
    return value


def _words(flags: object, loc: Loc) -> list[str]:
    parts = [flags] if isinstance(flags, str) else () if flags is None else flags
    if not isinstance(parts, list | tuple) or not all(isinstance(part, str) for part in parts):
        raise ProgramError(f"compile flags must be a string or a list of strings, not {flags!r}", loc)
    try:
        return [word for part in parts for word in shlex.split(part)]
    except ValueError as error:
        raise ProgramError(f"the compile flags {flags!r} cannot be split into words: {error}", loc) from None

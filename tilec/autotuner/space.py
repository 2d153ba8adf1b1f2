"""The candidates: a list of configs, or every combination of some values."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilec.autotuner.names import unknown_name
from tilec.autotuner.settings import Settings
from tilec.dtypes import lookup
from tilec.errors import ProgramError
from tilec.frontend.scalar import Scalar
from tilec.runtime.configs import SPEED_OPTIONS, PassConfigKey

Config = dict[str, Any]
Configs = Sequence[Mapping[str, Any]] | Mapping[str, Iterable[Any]]
Filter = Callable[..., object]
_MOST_COMBINATIONS = 1_000_000


@dataclass(frozen=True)
class Space:
    configs: Sequence[Config]
    is_list: bool  # then every one is timed

    @property
    def tuned(self) -> set[str]:
        return {name for config in self.configs for name in config}

    def where(self, accepts: Filter | None, arguments: Mapping[str, Any]) -> Space:
        """`accepts` gets by name what it asks for: a config's values, its options, and the call's arguments."""
        if accepts is None:
            return self
        wanted = inspect.signature(accepts).parameters.values()
        takes_all = any(each.kind is each.VAR_KEYWORD for each in wanted)

        def is_accepted(config: Config) -> bool:
            known = {**flattened(config), **arguments, **parameters_of(config)}
            for each in wanted:
                if each.name not in known and each.default is each.empty and each.kind is not each.VAR_KEYWORD:
                    raise unknown_name(f"`where` asks for `{each.name}`, which has no value", each.name, known)
            return bool(accepts(**(known if takes_all else {x.name: known[x.name] for x in wanted if x.name in known})))

        if not (kept := list(filter(is_accepted, self.configs))):
            raise ProgramError(f"the space is empty: `where` rejects all of its {len(self.configs)} candidates")
        return Space(kept, self.is_list)


def space_of(configs: object, function: str, signature: inspect.Signature) -> Space:
    names = [name for name, p in signature.parameters.items() if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    if isinstance(configs, Mapping):
        return Space(_combinations(configs, function, names, takes_any), is_list=False)
    listed = list(configs) if isinstance(configs, Iterable) else []
    if not listed or not all(isinstance(config, Mapping) for config in listed):
        problem = f"the configs of {function} must be a list of one or more dicts, or a dict of lists, not {configs!r}"
        raise ProgramError(problem)
    for key in dict.fromkeys(key for config in listed for key in config):
        if key not in (*names, "pass_configs") and not takes_any:
            problem = f"a config sets {key!r}, which is no parameter of {function}"
            if key in SPEED_OPTIONS:
                raise ProgramError(problem, None, f'In a list, write "pass_configs": {{"tilec.{key}": ...}}.')
            raise unknown_name(problem, key, [*names, "pass_configs"])
    return Space([dict(config) for config in listed], is_list=True)


def _combinations(axes: Mapping[Any, Any], function: str, names: Sequence[str], takes_any: bool) -> list[Config]:
    if not axes:
        raise ProgramError(f"the space of {function} is empty: it gives no parameter any values")
    options: dict[Any, str | None] = {}
    columns = []
    for key, values in axes.items():
        is_option = key not in names and (key in SPEED_OPTIONS or isinstance(key, PassConfigKey) or "." in str(key))
        if not is_option and key not in (*names, "pass_configs") and not takes_any:
            others = [*SPEED_OPTIONS, *(each.name for each in dataclasses.fields(Settings))]
            raise unknown_name(f"the space sets {key!r}, which is no parameter of {function}", key, names, others)
        if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise ProgramError(
                f"the values of {key} must be a list, not {values!r}", None, f"Write {key}=[{values!r}]."
            )
        columns.append([value.item() if isinstance(value, numbers.Number) and hasattr(value, "item") else value
                        for value in (sorted(values, key=str) if isinstance(values, set) else values)])  # fmt: skip
        if not columns[-1]:
            raise ProgramError(f"the space of {function} is empty: {key} has no values")
        options[key] = (f"tilec.{key}" if key in SPEED_OPTIONS else str(key)) if is_option else None
    if (count := math.prod(map(len, columns))) > _MOST_COMBINATIONS:
        raise ProgramError(f"the space of {function} has {count:,} combinations; {_MOST_COMBINATIONS:,} is the most")
    configs = []
    for row in itertools.product(*columns):
        pairs = list(zip(axes, row, strict=True))
        config = {key: value for key, value in pairs if options[key] is None}
        if chosen := {options[key]: value for key, value in pairs if options[key]}:
            config["pass_configs"] = {**(config.get("pass_configs") or {}), **chosen}
        configs.append(config)
    return configs


def parameters_of(config: Mapping[str, Any]) -> Config:
    return {name: value for name, value in config.items() if name != "pass_configs"}


def flattened(config: Mapping[str, Any]) -> Config:
    """With the options beside the parameters.

    >>> flattened({"stages": 2, "pass_configs": {"tilec.rotate": False}})
    {'stages': 2, 'rotate': False}
    """
    flat = parameters_of(config)
    for key, value in (config.get("pass_configs") or {}).items():
        bare = str(key).removeprefix("tilec.")
        flat[str(key) if bare in flat else bare] = value
    return flat


def spelled(value: Any) -> Any:
    """A value as JSON can hold it, and the same in every process."""
    if isinstance(value, enum.Enum):
        return str(value) if isinstance(value, str) else value.name
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):
        return float(value) if math.isfinite(value) else str(value)
    if isinstance(value, str | Scalar):
        return str(value)
    if isinstance(value, Mapping):
        return {str(key): spelled(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [spelled(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {part.name: spelled(getattr(value, part.name)) for part in dataclasses.fields(value)}
    name = getattr(value, "__name__", type(value).__name__)
    return str(lookup(value) or name)

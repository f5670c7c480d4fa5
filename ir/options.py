"""The options of `torch.compile(..., backend="jagfuse", options={...})`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, get_args

Target = Literal["auto", "cpp", "triton", "aten"]
Padding = Literal["eager", "zeros"]

_SPELLED = {"true": True, "1": True, "false": False, "0": False}


@dataclass(frozen=True)
class Options:
    target: Target = "auto"
    """What runs the batched ops. `auto` is Triton on CUDA and C++ on CPU; `aten` is plain PyTorch."""
    lift: bool = True
    """Capture a loop once, for any batch size. Without it, only unrolled graphs are rerolled."""
    strict: bool = False
    """A row loop left unbatched is an error."""
    check: bool = False
    """On CUDA, synchronise after each kernel so that bad data is a Python error, not a device assert."""
    verify: bool = False
    """Run the original code beside the compiled code on the first calls of each graph, and raise if they differ."""
    padding: Padding = "eager"
    """What the padded positions of a result hold. `zeros` says that nobody needs them, so they can be skipped."""
    disable: tuple[str, ...] = ()
    """The passes to leave out. They may also be given as one string, with commas."""

    def __post_init__(self) -> None:
        names: Any = self.disable
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        if not isinstance(names, list | tuple | set | frozenset) or not all(isinstance(name, str) for name in names):
            raise TypeError(f"the jagfuse option 'disable' must be a list of pass names, not {self.disable!r}")
        object.__setattr__(self, "disable", tuple(sorted(names)))
        if "batch" in names:  # no other pass can take a lifted loop
            object.__setattr__(self, "lift", False)
        if self.target not in get_args(Target):
            raise ValueError(f"unknown jagfuse target {self.target!r}; valid targets: {', '.join(get_args(Target))}")
        if self.padding not in get_args(Padding):
            raise ValueError(f"the jagfuse option 'padding' must be 'eager' or 'zeros', not {self.padding!r}")
        if self.verify and self.padding == "zeros":
            raise ValueError("the jagfuse option 'verify' compares with eager, whose padding is not 'zeros'")
        for option in fields(self):
            if option.type is bool and not isinstance(value := getattr(self, option.name), bool):
                raise TypeError(f"the jagfuse option {option.name!r} must be True or False, not {value!r}")

    @classmethod
    def parse(cls, given: "Mapping[str, Any] | Options | None") -> "Options":
        """Switches may be spelled as text, as they are when they come from a command line."""
        if isinstance(given, Options):
            return given
        types = {option.name: option.type for option in fields(cls)}
        values = dict(given or {})
        for name, value in values.items():
            if name not in types:
                raise ValueError(f"unknown jagfuse option {name!r}; valid options: {', '.join(types)}")
            if types[name] is bool and isinstance(value, str | int):
                values[name] = _SPELLED.get(str(value).lower(), value)
        return cls(**values)

"""The public names of the Python package, with their signatures. Run as a program, it prints them.

    RELEASE/bin/python tests/compat/public_names.py >tests/compat/release/names.txt

RELEASE is an environment with the release and the frameworks of all its adapters.
"""

import importlib
import inspect

# Each public module, and the framework that it needs.
MODULES = {
    "lpcoll": "numpy",
    "lpcoll.mpi": "mpi4py",
    "lpcoll.torch": "torch",
    "lpcoll.accelerate": "accelerate",
    "lpcoll.lightning": "lightning",
    "lpcoll.transformers": "transformers",
    "lpcoll.horovod": "horovod",
}
MADE_ONLY_BY_LPCOLL = ("Request",)


def signature(function):
    """Without annotations, and with `...` for a default that is not a literal."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if default is not parameter.empty and not isinstance(default, int | float | str | None):
            default = ...
        parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return inspect.Signature(parameters)


def _members(cls):
    """The class's own, and those that it inherits from others of lpcoll's."""
    for base in reversed(cls.__mro__):
        if base.__module__.startswith("lpcoll"):
            for name in (*vars(base), *inspect.get_annotations(base)):
                if not name.startswith("_") or name == "__enter__":
                    yield name


def describe(module_name):
    """Return a signature for each callable, and None for any other name."""
    module, names = importlib.import_module(module_name), {}
    for name in module.__all__:
        value = getattr(module, name)
        names[name] = None if name in MADE_ONLY_BY_LPCOLL else signature(value)
        for member in _members(value) if inspect.isclass(value) else ():
            attribute = getattr(value, member, None)
            names[f"{name}.{member}"] = signature(attribute) if callable(attribute) else None
    return names


if __name__ == "__main__":
    for public_module in MODULES:
        for public_name, parameters in describe(public_module).items():
            print(f"{public_module} {public_name}{parameters or ''}")

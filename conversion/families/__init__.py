"""The architectures that convert in and out. To add one, describe it as a `Family` in a new file here."""

from importlib import import_module
from pkgutil import iter_modules

from ..family import Family

FAMILIES: dict[str, Family] = {
    value.name: value
    for file in iter_modules(__path__)
    for value in vars(import_module(f".{file.name}", __name__)).values()
    if isinstance(value, Family)
}

"""hmops inside other libraries' models. Each submodule needs the library that it is named after."""

__all__: list[str] = []

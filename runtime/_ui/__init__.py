"""The dashboard. It stands on the public API alone, and on the extra `ui`."""

from importlib.util import find_spec

if _missing := [name for name in ("jinja2", "starlette", "uvicorn") if find_spec(name) is None]:
    raise ModuleNotFoundError(
        f"the dashboard needs {', '.join(_missing)}; install Perdure with its extra 'ui'",
        name=_missing[0],
    )

from tests.manual.pages import run_here  # noqa: F401

import pytest

pytest.register_assert_rewrite("tests.runtime.executors.contract")

"""How a check fails."""


class Violation(BaseException):
    """Not an `Exception`, so that it passes through the supervisor."""

    def __init__(self, rule, problem):
        super().__init__(f"{rule}: {problem}")
        self.rule = rule


def require(holds, rule, problem, *subjects):
    if not holds:
        raise Violation(rule, problem.format(*subjects))

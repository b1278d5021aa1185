"""Every action, by the name of its route."""

import re

from perdure._ui import account_actions, bulk_actions, run_actions, schedule_actions
from perdure._ui.action import Action

ACTIONS: dict[str, type[Action]] = {
    re.sub(r"(?<=.)(?=[A-Z])", "_", name).lower(): action
    for module in (run_actions, bulk_actions, account_actions, schedule_actions)
    for name, action in vars(module).items()
    if isinstance(action, type) and Action in action.__bases__
}

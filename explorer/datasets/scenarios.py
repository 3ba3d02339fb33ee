"""Find, read and validate scenario files."""

from pathlib import Path

from explorer.agent.options import check_pair
from explorer.core.scenario import EVERY_OTHER, TOOL_CALL, Scenario
from explorer.errors import UserError, prefix_errors
from explorer.files import read_toml
from explorer.paths import decode_file_name, expand_user

DEFAULT_SCENARIO = "calculator"
MAX_CONTRAST_PROMPTS = 256

_BUNDLED_DIRECTORY = Path(__file__).parents[1] / "agent" / "bundled"


def list_bundled_scenarios() -> list[str]:
    return sorted(path.stem for path in _BUNDLED_DIRECTORY.glob("*.toml"))


def load_scenario(name: str, base_directory: Path = Path()) -> Scenario:
    """Load a bundled scenario by name, or a file by path relative to `base_directory`."""
    is_bundled = name.lower() in list_bundled_scenarios()
    path = _BUNDLED_DIRECTORY / f"{name.lower()}.toml" if is_bundled else base_directory / expand_user(name)
    if not path.exists():
        raise UserError(
            f"There is no scenario '{name}'. Give a TOML file or one of: {', '.join(list_bundled_scenarios())}."
        )
    scenario = read_toml(path, Scenario)
    scenario = scenario.replace_fields(
        name=scenario.name or decode_file_name(path.stem), system=scenario.system.strip()
    )
    if scenario.style == "native" and not scenario.options:
        scenario = scenario.replace_fields(options=(TOOL_CALL, EVERY_OTHER))
    with prefix_errors(path):
        _validate_scenario(scenario)
    return scenario


def _validate_scenario(scenario: Scenario) -> None:
    if len(scenario.options) < 2:
        raise UserError("`options` needs at least two strings.")
    with prefix_errors("`options`"):
        check_pair((scenario.options[0], scenario.options[1]))
    with prefix_errors("`stages`"):
        for pair in scenario.stages:
            check_pair(pair)
    if "{result}" not in scenario.result:
        raise UserError("`result` must contain {result}, where the tool's output goes.")
    for index, tool in enumerate(scenario.tools):
        if scenario.style == "commands" and not tool.command:
            raise UserError(f"`tools[{index}]` needs a `command`: the text that calls it.")
        if tool.name in (earlier.name for earlier in scenario.tools[:index]):
            raise UserError(f"`tools[{index}].name` repeats '{tool.name}'. Rename one.")
    for index, message in enumerate(scenario.examples):
        if message.tool_calls or message.role == "text":
            raise UserError(f"`examples[{index}]` takes only a chat `role` and a `content`.")
    for option, prompts in scenario.contrast.items():
        if option not in scenario.named_options:
            valid_options = ", ".join(scenario.named_options)
            raise UserError(f"`contrast.{option}` is not one of the options: {valid_options}.")
        if len(prompts) > MAX_CONTRAST_PROMPTS:
            raise UserError(f"`contrast.{option}` is over the limit of {MAX_CONTRAST_PROMPTS}.")

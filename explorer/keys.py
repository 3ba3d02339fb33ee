"""The action registry, which defines the key bindings, footer, help and palette."""

from collections.abc import Mapping
from dataclasses import dataclass

from explorer.errors import Advice


@dataclass(frozen=True)
class Action:
    name: str
    keys: tuple[str, ...]
    title: str
    short: str  # for the footer
    group: str


def _build_group(group: str, *rows: tuple[str, str, str, str]) -> list[Action]:
    return [Action(name, tuple(keys.split()), title, short, group) for name, keys, short, title in rows]


ACTIONS = {
    action.name: action
    for action in (
        *_build_group(
            "Intervene",
            ("toggle", "space", "toggle", "Switch off what is under the cursor, or restore it"),
            ("patch", "p", "patch", "Patch it from the contrast prompts"),
            ("scale", "x", "scale", "Scale it by a factor"),
            ("steer", "+", "steer", "Steer toward the other option, or by a saved vector"),
            ("scope", "a", "scope", "Zero and scale at the decision, or at all positions"),
            ("undo", "u", "undo", "Undo"),
            ("redo", "U", "redo", "Redo"),
            ("clear", "c", "clear", "Clear all interventions"),
            ("rerun", "r", "rerun", "Rerun the reply under the interventions"),
        ),
        *_build_group(
            "Measure",
            ("why", "!", "why", "Open the conversation without the cause of the choice"),
            ("measure", "m", "measure", "Measure what is under the cursor"),
            ("sweep", "M", "sweep", "Sweep: measure the layer, or all that is listed"),
            ("sweep_model", "W", "sweep all", "Sweep the whole model"),
            ("flip", "f", "flip", "Find units that flip the decision when zeroed"),
            ("flip_by_patching", "F", "patch flip", "Find units that flip the decision when patched"),
            ("describe", "d", "describe", "Describe what the unit promotes and where it fires"),
            ("trace", "X", "trace", "Trace the unit's senders and receivers"),
            ("circuit", "*", "circuit", "Find the circuit; on it, keep only the circuit"),
            ("findings", "=", "findings", "Show the findings"),
            ("study", "S", "study", "Open the study, or run one on the scenario's prompts"),
            ("try", "Y", "try", "Check your changes against many questions"),
            ("cancel", "escape", "cancel", "Stop running jobs, replies and measurements"),
        ),
        *_build_group(
            "Converse",
            ("ask", "i", "ask", "Ask a new question"),
            ("follow_up", "I", "follow up", "Follow up, or type a tool's result"),
            ("next_decision", "n", "next decision", "Go to the next decision or argument"),
            ("previous_decision", "N", "previous", "Go to the previous decision"),
            ("options", "o", "options", "Choose the two options"),
            ("system_prompt", "e", "edit rule", "Edit the system prompt, or the selected message"),
            ("branches", "B", "branches", "List the conversation's branches, and go to one"),
            ("contrast", "C", "contrast", "Edit the contrast prompts"),
        ),
        *_build_group(
            "Look",
            ("previous_layer", "[", "layer", "Previous layer"),
            ("next_layer", "]", "layer", "Next layer"),
            ("view", "v", "view", "Next view of this pane"),
            ("previous_view", "V", "back", "Previous view of this pane"),
            ("range", "-", "range", "Select a range of text from here, or let go of it"),
            ("at_token", "@", "at token", "List units at the cursor's token, or at the decision"),
            ("select", "enter", "select", "Act on what is under the cursor"),
            ("sort", "s", "sort", "Sort the table"),
            ("jump", "/", "find", "Jump to a unit, token, reading or path"),
            ("whole_model", "A", "all layers", "List this layer's units or the whole model's"),
            ("side", "b", "side", "List supporters, opponents or both"),
            ("linear", "L", "linear", "Switch the lens between log and linear"),
            ("sink", "K", "sink", "Put the first token in or out of the colour scale"),
            ("template", "t", "template", "Show or hide the chat template's tokens"),
            ("maximise", "z", "zoom", "Maximise this pane, or restore it"),
        ),
        *_build_group(
            "Move",
            ("left", "h left", "", "Left"),
            ("down", "j down", "", "Down"),
            ("up", "k up", "", "Up"),
            ("right", "l right", "", "Right"),
            ("page_down", "pagedown", "", "Page on"),
            ("page_up", "pageup", "", "Page back"),
            ("start", "g home", "", "To the start"),
            ("end", "G end", "", "To the end"),
            ("next_pane", "tab", "", "Next pane"),
            ("previous_pane", "shift+tab", "", "Previous pane"),
            ("conversation", "1", "", "Conversation pane"),
            ("lens", "2", "", "Lens pane"),
            ("attention", "3", "", "Attention pane"),
            ("units", "4", "", "Unit pane"),
        ),
        *_build_group(
            "Replay",
            ("previous_step", ",", "step", "Previous step"),
            ("next_step", ".", "step", "Next step"),
            ("first_step", "<", "first", "First step"),
            ("last_step", ">", "last", "Last step"),
            ("seek", "#", "seek", "Go to a step by number"),
            ("play", "P", "play", "Play or pause (so does space)"),
        ),
        *_build_group(
            "Session",
            ("save", "w", "save", "Save under a name"),
            ("note", ";", "note", "Write a note on this step"),
            ("open", "O", "open", "Open a session"),
            ("go_live", "R", "go live", "Continue a replay live, stopped work or a dead worker"),
            ("copy", "y", "copy", "Copy this pane's text"),
            ("screenshot", "E", "export", "Export the screen as SVG"),
            ("theme", "T", "theme", "Switch the theme"),
            ("palette", ":", "commands", "Search all commands"),
            ("help", "?", "help", "Help: explain this pane"),
            ("quit", "q", "quit", "Quit"),
        ),
    )
}

_ADVICE_TEMPLATES = {
    Advice.CONTRAST: "Give some with --contrast, or with {contrast} in the app.",
    Advice.NEXT_DECISION: "Press {next_decision} for one that the reply reaches by itself.",
    Advice.RERUN: "Press {rerun} to run it.",
    Advice.PLACE_DECISION: "Press {select} on a token to make one.",
    Advice.ASK: "Press {ask} for a new text.",
    Advice.REMOVE_QUESTION: "Press {toggle} to strike it.",
    Advice.CHANGE_LAYER: "Press {previous_layer} or {next_layer} for another.",
    Advice.SAVE_SESSION: "Press {save} to save the session.",
    Advice.UNDO: "{undo} brings it back.",
}

_hint_keys = {name: action.keys[0] for name, action in ACTIONS.items()}


def get_key(name: str) -> str:
    """Return the key that hints display for the action `name`."""
    return _hint_keys[name]


def set_hint_keys(keys: Mapping[str, list[str]]) -> None:
    """Update the hints from `keys`, the user's bindings for each action.

    The hint for an unbound action refers to the command palette.
    """
    palette = next(iter(keys["palette"]), "the palette")
    _hint_keys.update({name: bound[0] if bound else f"{palette} {name}" for name, bound in keys.items()})


def insert_key_hints(message: str) -> str:
    """Return `message` with each `Advice` sentence replaced by one that names the key."""
    for advice, template in _ADVICE_TEMPLATES.items():
        if advice in message:
            message = message.replace(advice, template.format_map(_hint_keys))
    return message

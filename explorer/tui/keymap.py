"""The mapping from keys to actions."""

from collections.abc import Mapping

from textual.keys import KEY_ALIASES, Keys

from explorer.errors import UserError
from explorer.keys import ACTIONS, set_hint_keys


class Keymap:
    """The default keys with the user's `overrides`. Hints follow the latest keymap."""

    def __init__(self, overrides: Mapping[str, str]) -> None:
        valid_keys = {key.value for key in Keys} | set(KEY_ALIASES)
        self._action_of = {key: name for name, a in ACTIONS.items() if name not in overrides for key in a.keys}
        user_bindings: dict[str, str] = {}
        for name, keys in overrides.items():
            if name not in ACTIONS:
                raise UserError(f"`keys.{name}` is not an action. The actions are: {', '.join(ACTIONS)}.")
            for key in (word if len(word) == 1 else word.lower() for word in keys.split()):
                if len(key) > 1 and key not in valid_keys:
                    raise UserError(f"`keys.{name}`: '{key}' is not a key, such as x, space or ctrl+r.")
                if user_bindings.setdefault(key, name) != name:
                    raise UserError(f"`keys.{name}`: '{key}' is given to two actions.")
        self._action_of |= user_bindings
        set_hint_keys({name: self.get_keys(name) for name in ACTIONS})

    def get_action(self, key: str, character: str | None) -> str | None:
        return self._action_of.get(key) or self._action_of.get(character or "")

    def get_keys(self, name: str) -> list[str]:
        return [key for key, action in self._action_of.items() if action == name]

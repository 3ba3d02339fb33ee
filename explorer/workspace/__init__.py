"""The user's choices, their undo history and the actions on them, for the app and the API."""

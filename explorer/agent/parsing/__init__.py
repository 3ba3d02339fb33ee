"""Reading replies: their reasoning, calls, decisions and text segments."""

"""A custom tool of the kind that coding agents have: a grammar of lines, for changing files."""

GRAMMAR = r"""
start: opening change+ closing
opening: "=== Edit" LF
closing: "=== Done" LF?

change: created | removed
      | altered
created: "=== New: " path LF ("+" /(.*)/ LF)+ -> lines
removed: "=== Gone: " path LF
altered: "=== Alter: " path LF (place | line)+
place: ("@@" | "@@ " /(.+)/) LF
line: ("+" | "-" | " ") /(.*)/ LF
path: /(.+)/  // Any line.

%import common.LF
"""
PATCH = '=== Edit\n=== New: é.py\n+print("a\\n",\t1 < 2)  # 😀\n+\n=== Gone: b\n=== Done'
FORMAT = {"syntax": "lark", "definition": GRAMMAR}

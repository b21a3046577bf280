"""The supervisor of child processes: agents, git, gh and commands alike.

`child.spawn` is the way in. `pipes` carries a child's streams and `lines` cuts them up.
`descendants` finds and kills what a child started, and `guardian` does so if the host is killed.
`descriptors` makes a spawn wait when the host is near its limit of open files.
"""

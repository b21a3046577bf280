"""The supervisor of child processes: agents, git, gh and commands alike."""

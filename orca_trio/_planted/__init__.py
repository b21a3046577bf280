"""Keeps git, which runs unconfined, from running what a confined agent has planted for it.

Git runs the hooks of a repository and the commands that its settings name. Landlock cannot keep a
command from writing those, as they lie inside its folder, and no sandbox can keep it from making
a repository of its own in there. Confining git instead would break signing, pushing and the user's
own hooks. So `watches` notes what appears while something confined is at work, and `verdicts`
holds each git process against those notes. Whatever was there before is the user's, and runs.
Agents also set up hooks and filters in good faith, so `bypass` has git go on without the rest.
"""

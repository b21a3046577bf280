"""Confines the commands of agents and gates.

`bounds` works out what one run may touch, from the lists in `places`. `confinement` has that
enforced: it writes a plan for `launcher`, which runs in front of each command. `linux` and `macos`
each make the part of the plan that is their system's, and `host` says which of them applies.
"""

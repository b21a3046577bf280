"""Builds typed values from JSON data, and writes the JSON Schema of that data.

An annotation becomes a tree of readers that has the annotation's own shape: `list[A | B]` is a
reader of collections, over a reader of unions, over one for each class. A reader both reads and
describes, so what a model is shown cannot drift from what is enforced. msgspec reads the scalars.
pydantic reads its own models and validators, and is imported only when one of those turns up.
"""

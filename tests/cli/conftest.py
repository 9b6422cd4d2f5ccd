from stand_in_hub import hub  # noqa: F401

from hypothesis import HealthCheck, settings

_patient = {"deadline": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, database=None, max_examples=100, **_patient)
# pytest --hypothesis-profile=long
settings.register_profile("long", derandomize=False, max_examples=5000, **_patient)
settings.load_profile("quick")

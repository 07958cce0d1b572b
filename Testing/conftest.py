from hypothesis import settings
from lsr_ct.threads import wait_briefly

wait_briefly()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# docs/testing.md describes these targets.

.PHONY: test soak

# make test SUITES="lint c" runs some of the scripts in scripts/suites.
test:
	@scripts/test $(SUITES)

# Kills and restarts the clients of one server 2,500 times on each provider.
soak:
	@scripts/c-test --release --verbose soak.at_length

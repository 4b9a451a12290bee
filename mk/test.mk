# docs/testing.md describes these targets.

.PHONY: test

# make test SUITES="lint c" runs some of the scripts in scripts/suites.
test:
	@scripts/test $(SUITES)

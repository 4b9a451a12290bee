# docs/benchmarking.md describes this target.

.PHONY: bench

# make bench GROUPS="shm tcp" TURNS=3 PAGE=copy.md
bench:
	@bench/run $(if $(TURNS),--turns $(TURNS)) $(if $(PAGE),--page $(PAGE)) $(GROUPS)

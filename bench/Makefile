# Builds the benchmarks. bench/run and scripts/suites/fast-path call it.
# LIB is the folder of libfabric.so.1, and OPENMPI and MPICH are the prefixes of the MPIs.

OUT ?= ../build/bench
LIB ?= ../target/release

CFLAGS ?= -O2 -g
compile = $(CC) -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -Werror -pthread $(CFLAGS) $(LDFLAGS) -o $@ \
	$(filter %.c,$^)

.PHONY: all
all: $(patsubst %.c,$(OUT)/%,$(wildcard *.c)) $(OUT)/mpichbench $(OUT)/mpichpatterns

# No run path: each run names its library in LD_PRELOAD.
$(OUT)/%: %.c $(wildcard *.h ../include/rdma/*.h) | $(OUT)
	$(compile) -I../include -Wl,--as-needed -L$(LIB) -l:libfabric.so.1

from_prefix = -isystem $1/include -L$1/lib -Wl,-rpath,$1/lib

$(OUT)/mpibench $(OUT)/patterns: $(OUT)/%: %.c $(wildcard *.h) $(OPENMPI)/.complete | $(OUT)
	$(compile) $(call from_prefix,$(OPENMPI)) -lmpi

$(OUT)/mpichbench: mpibench.c
$(OUT)/mpichpatterns: patterns.c
$(OUT)/mpichbench $(OUT)/mpichpatterns: $(wildcard *.h) $(MPICH)/.complete | $(OUT)
	$(compile) $(call from_prefix,$(MPICH)) -lmpi

# Scalar loops over the data would hide the library's share of the time.
$(OUT)/patterns $(OUT)/mpichpatterns: override CFLAGS += -O3 -march=native

$(OUT)/ucxbench: ucxbench.c $(wildcard *.h) $(OPENMPI)/.complete | $(OUT)
	$(compile) $(call from_prefix,$(OPENMPI)) -lucp -lucs

$(OUT)/witness: witness.c common.h | $(OUT)
	$(compile) -shared -fPIC -ldl

$(OUT)/counter: counter.c $(wildcard *.h) $(OPENMPI)/.complete | $(OUT)
	$(compile) -isystem $(OPENMPI)/include -shared -fPIC -ldl

$(OUT):
	mkdir -p $@

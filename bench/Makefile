# Builds the benchmarks. bench/run and scripts/suites/fast-path call it.
# LIB is the folder of libfabric.so.1, and OPENMPI and MPICH are the prefixes of the MPIs.

OUT ?= ../build/bench
LIB ?= ../target/release

CFLAGS ?= -O2 -g
compile = $(CC) -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -Werror -pthread $(CFLAGS) $(LDFLAGS) -o $@ $<

.PHONY: all
all: $(patsubst %.c,$(OUT)/%,$(wildcard *.c)) $(OUT)/mpichbench

# No run path: each run names its library in LD_PRELOAD.
$(OUT)/%: %.c $(wildcard *.h ../include/rdma/*.h) | $(OUT)
	$(compile) -I../include -Wl,--as-needed -L$(LIB) -l:libfabric.so.1

with_mpi = -isystem $1/include -L$1/lib -Wl,-rpath,$1/lib -lmpi

$(OUT)/mpibench: mpibench.c common.h $(OPENMPI)/.complete | $(OUT)
	$(compile) $(call with_mpi,$(OPENMPI))

$(OUT)/mpichbench: mpibench.c common.h $(MPICH)/.complete | $(OUT)
	$(compile) $(call with_mpi,$(MPICH))

$(OUT):
	mkdir -p $@

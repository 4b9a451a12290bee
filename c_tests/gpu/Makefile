# Builds the GPU cases, the example and the stand-in drivers into OUT, with no CUDA toolkit.
# The programs find their driver at run time, so they also run on a real one: see ./run.

INCLUDE ?= ../../include
LIB ?= ../../target/debug
OUT ?= ../../build/gpu

CFLAGS ?= -O1 -g
flags := -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -Werror -pthread -I$(INCLUDE) -I../harness
libraries := -L$(LIB) -l:libfabric.so.1 -L$(OUT)/standin -l:libcuda.so.1 -ldl -lm
# A tail call would hide who the caller is.
shared := -shared -fPIC -fno-optimize-sibling-calls -Wl,-Bsymbolic

driver := $(filter-out standin/gdrapi.c,$(wildcard standin/*.c))
driver_headers := $(wildcard *.h standin/*.h)
objects := $(patsubst %.c,$(OUT)/objects/%.o,$(notdir $(wildcard ../harness/*.c cases/*.c)))
vpath %.c ../harness cases

# What each variant of the driver lacks. To the cases, the plain one looks like a real driver.
lacking_standin := nothing;
lacking_old := cuCtxGetId; cuCtxSetFlags; cuMemGetHandleForAddressRange;
lacking_plain := standin_calls; standin_forbidden_calls; standin_deepest_queue;
lacking_broken := cuEventCreate;

.PHONY: all
all: $(OUT)/weft-gpu-tests $(OUT)/gpu_policy $(OUT)/run $(OUT)/standin/libgdrapi.so.2 \
	$(foreach variant,plain old broken,$(OUT)/$(variant)/libcuda.so.1)

$(OUT)/%/libcuda.so.1: $(driver) $(driver_headers)
	@mkdir -p $(@D)
	echo '{ local: $(lacking_$*) };' >$(@D)/symbols
	$(CC) $(flags) $(CFLAGS) $(shared) -Wl,-soname,$(@F),--version-script=$(@D)/symbols -o $@ $(driver) -ldl
	ln -sf $(@F) $(@D)/libcuda.so

$(OUT)/standin/libgdrapi.so.2: standin/gdrapi.c $(OUT)/standin/libcuda.so.1
	$(CC) $(flags) $(CFLAGS) $(shared) -Wl,-soname,$(@F) -o $@ $^

$(OUT)/objects/%.o: %.c
	@mkdir -p $(@D)
	$(CC) $(flags) $(CFLAGS) -fPIC -MMD -MP -c -o $@ $<

$(OUT)/weft-gpu-tests: $(objects) $(OUT)/standin/libcuda.so.1
	$(CC) -pthread -Wl,-z,lazy $(LDFLAGS) -o $@ $(objects) $(libraries)

$(OUT)/gpu_policy: ../../examples/gpu_policy.c $(OUT)/standin/libcuda.so.1
	$(CC) $(flags) $(CFLAGS) $(LDFLAGS) -o $@ $< $(libraries)

$(OUT)/run: run
	install -D $< $@

-include $(objects:.o=.d)

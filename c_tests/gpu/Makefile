# Builds the GPU cases, the example and the stand-in drivers into OUT, with no CUDA toolkit.
# The programs find their driver at run time, so they also run on a real one: see ./run.
# With HSA_INCLUDE, the folder that holds hsa/hsa.h, it builds the same for AMD's GPUs.

INCLUDE ?= ../../include
LIB ?= ../../target/debug
OUT ?= ../../build/gpu

CFLAGS ?= -O1 -g
flags := -std=gnu11 -D_GNU_SOURCE -Wall -Wextra -Werror -pthread -I$(INCLUDE) -I../harness -Icases
libraries := -L$(LIB) -l:libfabric.so.1 -ldl -lm
cuda := -L$(OUT)/standin -l:libcuda.so.1
hsa := $(OUT)/rocr/libhsa-runtime64.so.1
# A tail call would hide who the caller is.
shared = -shared -fPIC -fno-optimize-sibling-calls -Wl,-Bsymbolic,-soname,$(@F)

device := $(addprefix $(OUT)/device/,driver.o memory.o streams.o)
objects_of = $(patsubst %.c,$(OUT)/objects/$(1)/%.o,$(notdir $(wildcard $(2))))
harness := $(call objects_of,harness,../harness/*.c)
for_cuda := $(call objects_of,cuda,cases/*.c cases/cuda/*.c)
for_rocr := $(call objects_of,rocr,cases/*.c cases/rocr/*.c)
vpath %.c ../harness cases cases/cuda cases/rocr

# What each variant of the driver lacks. To the cases, the plain one looks like a real driver.
lacking_standin := nothing;
lacking_old := cuCtxGetId; cuCtxSetFlags; cuMemGetHandleForAddressRange;
lacking_plain := standin_calls; standin_forbidden_calls; standin_deepest_queue;
lacking_broken := cuEventCreate;

.PHONY: all
.SECONDARY:
all: $(OUT)/weft-gpu-tests $(OUT)/gpu_policy $(OUT)/run $(OUT)/standin/libgdrapi.so.2 \
	$(OUT)/standin/libcuda.so $(foreach variant,plain old broken,$(OUT)/$(variant)/libcuda.so.1) \
	$(if $(HSA_INCLUDE),$(OUT)/weft-rocr-tests)

define compile
@mkdir -p $(@D)
$(CC) $(flags) $(CFLAGS) $(1) -fPIC -MMD -MP -c -o $@ $<
endef

$(OUT)/device/%.o: standin/%.c
	$(call compile,-fno-optimize-sibling-calls $(HSA_INCLUDE:%=-isystem %))

$(OUT)/%/libcuda.so.1: $(device)
	@mkdir -p $(@D)
	echo '{ local: $(lacking_$*) };' >$(@D)/symbols
	$(CC) $(shared) -Wl,--version-script=$(@D)/symbols -o $@ $^ -pthread -ldl

$(hsa): $(device) $(OUT)/device/hsa.o
	@mkdir -p $(@D)
	echo '{ local: cu*; };' >$(@D)/symbols
	$(CC) $(shared) -Wl,--version-script=$(@D)/symbols -o $@ $^ -pthread -ldl

$(OUT)/standin/libgdrapi.so.2: $(OUT)/device/gdrapi.o $(OUT)/standin/libcuda.so.1
	$(CC) $(shared) -o $@ $^

$(OUT)/standin/libcuda.so: standin/stub.c | $(OUT)/standin/libcuda.so.1
	$(CC) $(flags) $(CFLAGS) $(shared) -o $@ $<

$(OUT)/objects/harness/%.o: %.c
	$(call compile)

$(OUT)/objects/cuda/%.o: %.c
	$(call compile,-DON_CUDA=1)

$(OUT)/objects/rocr/%.o: %.c
	$(call compile,-DON_CUDA=0 -isystem $(HSA_INCLUDE))

$(OUT)/weft-gpu-tests: $(harness) $(for_cuda) $(OUT)/standin/libcuda.so.1
	$(CC) -pthread -Wl,-z,lazy $(LDFLAGS) -o $@ $(filter %.o,$^) $(libraries) $(cuda)

$(OUT)/weft-rocr-tests: $(harness) $(for_rocr) $(hsa)
	$(CC) -pthread -Wl,-z,lazy $(LDFLAGS) -o $@ $^ $(libraries)

$(OUT)/gpu_policy: ../../examples/gpu_policy.c $(OUT)/standin/libcuda.so.1
	$(CC) $(flags) $(CFLAGS) $(LDFLAGS) -o $@ $< $(libraries) $(cuda)

$(OUT)/run: run
	install -D $< $@

-include $(wildcard $(OUT)/objects/*/*.d $(OUT)/device/*.d)

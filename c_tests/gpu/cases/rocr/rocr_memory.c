/* The cases' own use of HSA. */
#include "gpu.h"

#include <hsa/hsa_ext_amd.h>

#define HSA(call) check_equal(HERE, #call, (call), HSA_STATUS_SUCCESS)

struct search {
	hsa_device_type_t type;
	int to_skip;
	hsa_amd_memory_pool_t pool;
};

static hsa_status_t consider_pool(hsa_amd_memory_pool_t pool, void *search)
{
	bool allocates;
	HSA(hsa_amd_memory_pool_get_info(pool, HSA_AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED, &allocates));
	((struct search *)search)->pool = pool;
	return allocates ? HSA_STATUS_INFO_BREAK : HSA_STATUS_SUCCESS;
}

static hsa_status_t consider_agent(hsa_agent_t agent, void *data)
{
	struct search *search = data;
	hsa_device_type_t type;
	HSA(hsa_agent_get_info(agent, HSA_AGENT_INFO_DEVICE, &type));
	if (type != search->type || search->to_skip--)
		return HSA_STATUS_SUCCESS;
	return hsa_amd_agent_iterate_memory_pools(agent, consider_pool, search);
}

/* To HSA, managed memory is the host's own. */
struct memory allocate_on(int device, enum kind kind, size_t len)
{
	struct memory memory = {.kind = kind, .len = len, .device = device};
	struct search search = {kind == DEVICE ? HSA_DEVICE_TYPE_GPU : HSA_DEVICE_TYPE_CPU, device, {0}};
	HSA(hsa_init());
	if (kind == HOST || kind == MANAGED)
		memory.bytes = buffer_of(len);
	else if (hsa_iterate_agents(consider_agent, &search) == HSA_STATUS_INFO_BREAK)
		HSA(hsa_amd_memory_pool_allocate(search.pool, len, 0, (void **)&memory.bytes));
	else
		skip("needs another GPU");
	return zeroed(memory);
}

void free_on_device(struct memory *memory)
{
	HSA(hsa_amd_memory_pool_free(memory->bytes));
}

static void copy(const struct memory *memory, void *to, const void *from, size_t len)
{
	if (memory->kind == DEVICE)
		HSA(hsa_memory_copy(to, from, len));
	else
		memcpy(to, from, len);
}

void put_bytes(const struct memory *memory, size_t offset, const void *bytes, size_t len)
{
	copy(memory, memory->bytes + offset, bytes, len);
}

void get_bytes(const struct memory *memory, size_t offset, void *bytes, size_t len)
{
	copy(memory, bytes, memory->bytes + offset, len);
}

int export_dmabuf(const struct memory *memory, uint64_t *offset)
{
	int file;
	HSA(hsa_amd_portable_export_dmabuf(memory->bytes, memory->len, &file, offset));
	return file;
}

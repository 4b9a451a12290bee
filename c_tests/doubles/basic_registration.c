/* Preloaded, it makes every fi_getinfo answer need virtual addresses and the provider's keys.
 * MPICH uses basic registration only when it is told that, and no provider here needs it. */
#include <dlfcn.h>
#include <rdma/fabric.h>

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
	       const struct fi_info *hints, struct fi_info **info)
{
	__typeof__(fi_getinfo) *real = dlsym(RTLD_NEXT, "fi_getinfo");
	int result = real(version, node, service, flags, hints, info);
	for (struct fi_info *entry = result ? NULL : *info; entry; entry = entry->next)
		entry->domain_attr->mr_mode |= FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	return result;
}

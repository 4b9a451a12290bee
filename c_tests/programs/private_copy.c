/* private_copy LIBRARY [STOCK]: opens the library with RTLD_LOCAL, as Python and Intel MPI do, sets
 * a parameter of the back end's tcp;ofi_rxm, and prints what became of it. With STOCK, the program has
 * started that libfabric itself. Its objects are closed by a destructor. */
#include <dlfcn.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_ext.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define NEED(condition) ((condition) ? (void)0 : (puts(#condition " is false"), exit(1)))
#define SYMBOL(library, name) ((__typeof__(&name))dlsym(library, #name))

static struct fid_fabric *fabric;
static struct fid_domain *domain;

__attribute__((destructor)) static void close_late(void)
{
	if (domain && !fi_close(&domain->fid) && !fi_close(&fabric->fid))
		puts("closed");
}

int main(int argc, char **argv)
{
	struct fi_info *info;
	void *stock = argc > 2 ? dlopen(argv[2], RTLD_NOW) : NULL;
	if (stock)
		NEED(!SYMBOL(stock, fi_getinfo)(FI_VERSION(1, 9), NULL, NULL, FI_PROV_ATTR_ONLY, NULL, &info));
	void *weft = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
	NEED(weft);
	NEED(!SYMBOL(weft, fi_param_set)(NULL, "backend_providers", "tcp"));
	NEED(!SYMBOL(weft, fi_param_set)(NULL, "ofi_rxm_tx_size", "333"));
	struct fi_info *hints = SYMBOL(weft, fi_dupinfo)(NULL);
	hints->caps = FI_ATOMIC;
	hints->fabric_attr->prov_name = strdup("tcp;ofi_rxm");
	NEED(!SYMBOL(weft, fi_getinfo)(FI_VERSION(2, 6), NULL, NULL, 0, hints, &info));
	NEED(!SYMBOL(weft, fi_fabric)(info->fabric_attr, &fabric, NULL));
	NEED(!fi_domain(fabric, info, &domain, NULL));
	printf("size %zu, a change gives %d\n", info->tx_attr->size,
	       SYMBOL(weft, fi_param_set)(NULL, "ofi_rxm_tx_size", "64"));
	return 0;
}

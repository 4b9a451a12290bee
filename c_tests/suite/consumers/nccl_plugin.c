/* The hints and calls of aws-ofi-nccl 1.21's send-and-receive protocol, on host memory. */
#include "assembly.h"

#include <pthread.h>

enum { HANDLE_ADDRESS_LIMIT = 56, THREADS = 4, IN_FLIGHT = 8 };

/* Each thread of the plugin has two endpoints on one queue, in a domain that all threads share. */
struct channel {
	struct assembly data, connection_manager;
	fi_addr_t remote_manager;
	bool sends;
	uint64_t seed;
};

static struct fi_info *find(void)
{
	struct fi_info *info,
		*hints = consumer_hints(FI_LOCAL_COMM | FI_REMOTE_COMM | FI_TAGGED | FI_MSG);
	hints->domain_attr->mr_mode =
		FI_MR_LOCAL | FI_MR_ENDPOINT | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->domain_attr->mr_key_size = 2;
	hints->domain_attr->threading = FI_THREAD_SAFE;
	hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
	if (provider_is("hybrid"))
		unsetenv("FI_PROVIDER");
	else
		setenv("FI_PROVIDER", provider, 1);
	OK(fi_getinfo(FI_VERSION(1, 6), NULL, NULL, 0, hints, &info));
	fi_freeinfo(hints);

	CHECK(provider_is(info->fabric_attr->prov_name));
	CHECK(info->domain_attr->mr_key_size >= 2);
	CHECK_EQ(info->domain_attr->mr_mode, 0);
	CHECK(!info->nic || (info->nic->device_attr && info->nic->bus_attr && info->nic->link_attr));
	return info;
}

static struct assembly open_endpoint(struct fi_info *info, struct assembly *domain_of,
				     bool share_queue)
{
	struct assembly made = assemble(info, (struct assembly_spec){
		.cq = {.size = 12288, .format = FI_CQ_FORMAT_TAGGED},
		.domain_of = domain_of, .share_queue = share_queue});
	bool permitted = false;
	OK(fi_setopt(&made.ep->fid, FI_OPT_ENDPOINT, FI_OPT_SHARED_MEMORY_PERMITTED, &permitted,
		     sizeof permitted));
	OK(fi_enable(made.ep));
	CHECK(assembly_name(&made).len <= HANDLE_ADDRESS_LIMIT);
	return made;
}

/* The managers swap the names of the data endpoints. */
static fi_addr_t connect_channel(struct channel *channel)
{
	struct name own = assembly_name(&channel->data), other;
	struct assembly *manager = &channel->connection_manager;
	OK(fi_recv(manager->ep, &other, sizeof other, NULL, FI_ADDR_UNSPEC, &other));
	POST(fi_send(manager->ep, &own, sizeof own, NULL, channel->remote_manager, &own));
	NEXT(manager, ANY_CONTEXT);
	NEXT(manager, ANY_CONTEXT);
	return assembly_insert(&channel->data, other);
}

/* Every channel uses the same tag and receives from anyone, yet must get only its own data. */
static void *transfer(void *argument)
{
	enum { TAG = 1 };
	struct channel *channel = argument;
	struct assembly *data = &channel->data;
	fi_addr_t remote = connect_channel(channel);
	char *buffers = buffer_of(IN_FLIGHT * 2 * MIB);
	struct fid_mr *mr =
		register_buffer(data, buffers, IN_FLIGHT * 2 * MIB, FI_SEND | FI_RECV, channel->seed);
	FOR_SOME_SIZES(len) {
		for (size_t i = 0; i < IN_FLIGHT; i++) {
			char *buffer = buffers + i * len;
			if (channel->sends) {
				fill_pattern(buffer, len, channel->seed + i);
				POST(fi_tsend(data->ep, buffer, len, fi_mr_desc(mr), remote, TAG, buffer));
			} else {
				POST(fi_trecv(data->ep, buffer, len, fi_mr_desc(mr), FI_ADDR_UNSPEC, TAG, 0, buffer));
			}
		}
		for (size_t i = 0; i < IN_FLIGHT; i++) {
			struct fi_cq_err_entry entry = NEXT(data, ANY_CONTEXT);
			CHECK(channel->sends || entry.len == len);
		}
		for (size_t i = 0; i < IN_FLIGHT; i++)
			CHECK_PATTERN(buffers + i * len, len, channel->seed + i);
	}
	OK(fi_close(&mr->fid));
	return NULL;
}

static void run_rank(struct peer other, void *sends)
{
	struct fi_info *info = find();
	struct channel channels[THREADS];
	pthread_t threads[THREADS];
	for (int i = 0; i < THREADS; i++) {
		struct channel *channel = &channels[i];
		channel->data = open_endpoint(info, i ? &channels[0].data : NULL, false);
		channel->connection_manager = open_endpoint(info, &channel->data, true);
		channel->remote_manager = assembly_meet(&channel->connection_manager, other);
		channel->sends = sends;
		channel->seed = 100 * (i + 1);
	}
	for (int i = 0; i < THREADS; i++)
		OK(pthread_create(&threads[i], NULL, transfer, &channels[i]));
	for (int i = THREADS; i--;) {
		OK(pthread_join(threads[i], NULL));
		dismantle(&channels[i].connection_manager);
		dismantle(&channels[i].data);
	}
	fi_freeinfo(info);
}

TEST(four_threads_connect_and_transfer, .providers = NETWORK_PROVIDERS)
{
	struct peer sender = start_peer(run_rank, "sends");
	run_rank(sender, NULL);
	join_peer(sender);
}

/* The plugin makes a device of every entry that has the first one's name. */
TEST(one_device_is_found, ONLY_ON("hybrid", "the others list every interface"))
{
	struct fi_info *info = find();
	for (struct fi_info *other = info->next; other; other = other->next)
		CHECK(!provider_is(other->fabric_attr->prov_name));
	fi_freeinfo(info);
}

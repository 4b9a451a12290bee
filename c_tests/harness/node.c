#include "test.h"

#include <stdatomic.h>

static _Thread_local struct node *nodes;
/* Marks a kept completion that has been taken. */
static char taken_mark;

struct fi_info *hints_for(const struct node_spec *spec)
{
	struct fi_info *hints = fi_allocinfo();
	CHECK(hints);
	hints->caps = spec->caps ? spec->caps : FI_MSG | FI_TAGGED;
	hints->addr_format = spec->addr_format;
	hints->ep_attr->type = FI_EP_RDM;
	hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
	hints->domain_attr->threading = spec->threading ? spec->threading : FI_THREAD_DOMAIN;
	hints->domain_attr->data_progress = spec->progress ? spec->progress : FI_PROGRESS_MANUAL;
	hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;
	hints->domain_attr->cq_data_size = 8;
	hints->fabric_attr->prov_name = strdup(spec->provider ? spec->provider : provider);
	if (spec->name) {
		CHECK(hints->src_addr = malloc(spec->name->len));
		hints->src_addrlen = spec->name->len;
		memcpy(hints->src_addr, spec->name->bytes, spec->name->len);
	}
	if (spec->edit_hints)
		spec->edit_hints(hints);
	return hints;
}

static void open_domain(struct node *node, const struct node_spec *spec)
{
	struct fi_info *hints = hints_for(spec);
	OK(fi_getinfo(spec->version ? spec->version : FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION),
		      spec->host, spec->service, spec->host || spec->service ? FI_SOURCE : 0, hints,
		      &node->info));
	fi_freeinfo(hints);
	node->owns_domain = !spec->domain_of;
	if (spec->domain_of) {
		node->fabric = spec->domain_of->fabric;
		node->domain = spec->domain_of->domain;
		return;
	}
	OK(fi_fabric(node->info->fabric_attr, &node->fabric, NULL));
	OK(fi_domain(node->fabric, node->info, &node->domain, NULL));
}

struct node *open_node(const struct node_spec *spec)
{
	struct node *node = buffer_of(sizeof *node);
	struct fi_av_attr av_attr = {.type = FI_AV_TABLE};
	struct fi_cq_attr cq_attr = {.format = FI_CQ_FORMAT_TAGGED, .wait_obj = spec->wait};
	uint64_t selective = spec->selective ? FI_SELECTIVE_COMPLETION : 0;

	open_domain(node, spec);
	OK(fi_av_open(node->domain, &av_attr, &node->av, NULL));
	OK(fi_cq_open(node->domain, &cq_attr, &node->tx_cq, NULL));
	node->rx_cq = node->tx_cq;
	if (spec->separate_queues)
		OK(fi_cq_open(node->domain, &cq_attr, &node->rx_cq, NULL));
	OK(fi_endpoint(node->domain, node->info, &node->ep, NULL));
	if (node->info->ep_attr->type != FI_EP_MSG)
		OK(fi_ep_bind(node->ep, &node->av->fid, 0));
	OK(fi_ep_bind(node->ep, &node->tx_cq->fid, FI_TRANSMIT | selective));
	OK(fi_ep_bind(node->ep, &node->rx_cq->fid, FI_RECV | selective));
	if (spec->before_enable)
		spec->before_enable(node);
	if (!spec->disabled)
		OK(fi_enable(node->ep));
	node->addr = FI_ADDR_NOTAVAIL;
	node->next = nodes;
	return nodes = node;
}

void open_group(struct node **group, size_t count, const struct node_spec *spec)
{
	for (size_t i = 0; i < count; i++) {
		group[i] = open_node(spec);
		group[i]->addr = i;
	}
	for (size_t i = 0; i < count; i++)
		for (size_t j = 0; j < count; j++)
			CHECK_EQ(insert_name(group[i], name_of(group[j])), j);
}

static void check_nothing_kept(const char *where, struct node *node)
{
	struct completion extra;
	if (take_completion(node, ANY_CONTEXT, &extra))
		fail_at(where, "unexpected completion: context %p, flags %#lx, len %zu, error %d %s",
			extra.context, extra.flags, extra.len, extra.err, extra.text);
}

void close_with_node(struct node *node, struct fid *object)
{
	node->adopted = reallocarray(node->adopted, node->adopted_count + 1, sizeof object);
	CHECK(node->adopted);
	node->adopted[node->adopted_count++] = object;
}

void close_node(struct node *node)
{
	struct node **link = &nodes;
	while (*link != node)
		link = &(*link)->next;
	*link = node->next;

	check_nothing_kept("closing a node", node);
	if (node->ep)
		OK(fi_close(&node->ep->fid));
	while (node->adopted_count)
		OK(fi_close(node->adopted[--node->adopted_count]));
	if (node->rx_cq != node->tx_cq)
		OK(fi_close(&node->rx_cq->fid));
	OK(fi_close(&node->tx_cq->fid));
	OK(fi_close(&node->av->fid));
	if (node->owns_domain) {
		OK(fi_close(&node->domain->fid));
		OK(fi_close(&node->fabric->fid));
	}
	fi_freeinfo(node->info);
	free(node->adopted);
	free(node->kept);
	*node = (struct node){0};
}

void close_all_nodes(void)
{
	drive();
	while (nodes)
		close_node(nodes);
}

void forget_all_nodes(void)
{
	nodes = NULL;
}

struct name name_of(struct node *node)
{
	struct name name = {.len = sizeof name.bytes};
	OK(fi_getname(&node->ep->fid, name.bytes, &name.len));
	return name;
}

fi_addr_t insert_name(struct node *node, struct name name)
{
	fi_addr_t addr = FI_ADDR_NOTAVAIL;
	RETURNS(fi_av_insert(node->av, name.bytes, 1, &addr, 0, NULL), 1);
	return addr;
}

struct region register_region(struct node *node, void *bytes, size_t len, uint64_t access)
{
	static atomic_ulong next_key = 0x7e570000;
	struct region region = {.bytes = bytes};
	OK(fi_mr_reg(node->domain, bytes, len, access, 0, next_key++, 0, &region.mr, NULL));
	region.key = fi_mr_key(region.mr);
	if (node->info->domain_attr->mr_mode & FI_MR_VIRT_ADDR)
		region.address = (uintptr_t)bytes;
	return region;
}

struct region new_region(struct node *node, size_t len, uint64_t access)
{
	struct region region = register_region(node, buffer_of(len), len, access);
	close_with_node(node, &region.mr->fid);
	return region;
}

struct fid_cntr *bind_counter(struct node *node, uint64_t flags)
{
	struct fi_cntr_attr attr = {.events = FI_CNTR_EVENTS_COMP, .wait_obj = FI_WAIT_UNSPEC};
	struct fid_cntr *counter;
	OK(fi_cntr_open(node->domain, &attr, &counter, NULL));
	OK(fi_ep_bind(node->ep, &counter->fid, flags));
	close_with_node(node, &counter->fid);
	return counter;
}

static void keep(struct node *node, struct completion completion)
{
	if (node->kept_end == node->kept_room) {
		node->kept_room = node->kept_room * 2 + 64;
		node->kept = reallocarray(node->kept, node->kept_room, sizeof completion);
		CHECK(node->kept);
	}
	node->kept[node->kept_end++] = completion;
}

static void keep_error(struct node *node, struct fid_cq *cq)
{
	struct fi_cq_err_entry error = {0};
	char text[512] = "";
	RETURNS(fi_cq_readerr(cq, &error, 0), 1);
	CHECK(error.err > 0);
	const char *found = fi_cq_strerror(cq, error.prov_errno, error.err_data, text, sizeof text);
	CHECK(found);
	keep(node, (struct completion){error.op_context, error.buf, error.flags, error.data,
				       error.tag, error.len, error.olen, FI_ADDR_NOTAVAIL, error.err,
				       strcpy(buffer_of(strlen(found) + 1), found)});
}

static bool read_queue(struct node *node, struct fid_cq *cq)
{
	struct fi_cq_tagged_entry entries[64];
	fi_addr_t sources[COUNT_OF(entries)];
	ssize_t count = fi_cq_readfrom(cq, entries, node->unread ? 0 : COUNT_OF(entries), sources);
	if (count == -FI_EAVAIL && !node->unread)
		keep_error(node, cq);
	else if (count < 0 && count != -FI_EAGAIN && count != -FI_EAVAIL)
		FAIL("fi_cq_readfrom: %s", fi_strerror((int)-count));
	for (ssize_t i = 0; i < count; i++) {
		struct fi_cq_tagged_entry *entry = &entries[i];
		keep(node, (struct completion){entry->op_context, entry->buf, entry->flags, entry->data,
					       entry->tag, entry->len, 0, sources[i], 0, ""});
	}
	return count > 0;
}

void drive(void)
{
	static _Thread_local unsigned empty_rounds;
	bool found = false;
	for (struct node *node = nodes; node; node = node->next) {
		if (node->paused)
			continue;
		found |= read_queue(node, node->tx_cq);
		if (node->rx_cq != node->tx_cq)
			found |= read_queue(node, node->rx_cq);
	}
	/* Cases share few cores. On a busy machine a short sleep ends sooner than a yield. */
	empty_rounds = found ? 0 : empty_rounds + 1;
	if (empty_rounds % 16 == 15)
		usleep(empty_rounds > 2000 ? 100 : 1);
}

void drive_for(double seconds)
{
	for (double end = now() + seconds; drive(), now() < end;)
		;
}

void keep_waiting(const char *where, const char *what, double *since, double seconds)
{
	if (!*since)
		*since = now();
	else if (now() - *since > scaled(seconds))
		fail_at(where, "still waiting after %g s for %s", scaled(seconds), what);
	drive();
}

bool take_completion(struct node *node, void *context, struct completion *taken)
{
	for (size_t i = node->first_kept; i < node->kept_end; i++) {
		if (node->kept[i].context == &taken_mark ||
		    (context != ANY_CONTEXT && node->kept[i].context != context))
			continue;
		*taken = node->kept[i];
		node->kept[i].context = &taken_mark;
		while (node->first_kept < node->kept_end &&
		       node->kept[node->first_kept].context == &taken_mark)
			node->first_kept++;
		if (node->first_kept == node->kept_end)
			node->first_kept = node->kept_end = 0;
		return true;
	}
	return false;
}

struct completion await_at(const char *where, struct node *node, void *context, int err)
{
	struct completion done;
	for (double since = 0; !take_completion(node, context, &done);)
		keep_waiting(where, "a completion", &since, WAIT_SECONDS);
	if (err != ANY_OUTCOME && done.err != err)
		fail_at(where, "the operation ended with %d (%s: %s), not %d (%s)", done.err,
			fi_strerror(done.err), done.text, err, fi_strerror(err));
	return done;
}

void check_quiet(const char *where, struct node *node)
{
	for (int round = 0; round < 50; round++)
		drive();
	drive_for(scaled(0.01));
	check_nothing_kept(where, node);
}

void check_transfer(const char *where, struct node *a, fi_addr_t to, struct node *b, size_t len)
{
	enum { TAG = 0x7e57 };
	char *sent = malloc(len + 1), *received = calloc(len + 1, 1);
	CHECK(sent && received);
	fill_pattern(sent, len, len);
	check_result(where, "fi_trecvmsg",
		     RETRY(tagged_receive(b, FI_ADDR_UNSPEC, received, len, TAG, FI_COMPLETION)), 0);
	check_result(where, "fi_tsendmsg", RETRY(tagged_send(a, to, sent, len, TAG, FI_COMPLETION)), 0);
	await_at(where, a, sent, 0);
	check_equal(where, "the length", await_at(where, b, received, 0).len, len);
	check_pattern(where, received, len, len);
	free(sent);
	free(received);
}

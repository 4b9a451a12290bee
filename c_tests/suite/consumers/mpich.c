/* The hints and calls of MPICH 5.0's ofi netmod, in a build that picks its provider at run time. */
#include "assembly.h"

#define ATOMIC_ORDER \
	(FI_ORDER_ATOMIC_RAR | FI_ORDER_ATOMIC_RAW | FI_ORDER_ATOMIC_WAR | FI_ORDER_ATOMIC_WAW)
#define PROTOCOL_BITS 0x0007000000000000

enum { BUFFERS = 8, WINDOW_KEY = 5 };

struct rank {
	struct assembly fi;
	struct fid_cntr *rma_counter;
	fi_addr_t other;
	char *first_buffer;
};

static int score(const struct fi_info *info)
{
	if (~info->caps & (FI_MSG | FI_MULTI_RECV))
		return 0;
	return 1 + (info->domain_attr->cq_data_size >= 4) + !!(info->caps & FI_TAGGED) +
	       !!(info->caps & FI_RMA) +
	       ((info->caps & FI_ATOMIC) && !(~info->tx_attr->msg_order & ATOMIC_ORDER));
}

/* Scores the answers to version 0.0, then asks the winner for all that it advertised. */
static struct fi_info *find(void)
{
	struct fi_info *all, *info;
	if (provider_is("hybrid"))
		unsetenv("FI_PROVIDER");
	else
		setenv("FI_PROVIDER", provider, 1);
	OK(fi_getinfo(0, NULL, NULL, 0, NULL, &all));
	CHECK(provider_is(all->fabric_attr->prov_name));
	CHECK_EQ(score(all), 5);

	struct fi_info *hints = consumer_hints(all->caps);
	hints->mode |= FI_ASYNC_IOV | FI_RX_CQ_DATA;
	hints->fabric_attr->prov_name = strdup(provider);
	*hints->domain_attr = (struct fi_domain_attr){
		.threading = FI_THREAD_DOMAIN, .control_progress = FI_PROGRESS_MANUAL,
		.data_progress = FI_PROGRESS_MANUAL, .resource_mgmt = FI_RM_ENABLED,
		.av_type = FI_AV_TABLE, .mr_mode = FI_MR_ENDPOINT, .cq_data_size = 4};
	hints->tx_attr->op_flags = FI_COMPLETION | FI_DELIVERY_COMPLETE;
	hints->tx_attr->msg_order = FI_ORDER_SAS | ATOMIC_ORDER;
	hints->rx_attr->op_flags = FI_COMPLETION;
	hints->rx_attr->msg_order = FI_ORDER_SAS;
	hints->ep_attr->mem_tag_format = PROTOCOL_BITS | INT32_MAX;
	OK(fi_getinfo(HEADER_VERSION, NULL, NULL, 0, hints, &info));
	fi_freeinfo(hints);
	fi_freeinfo(all);

	CHECK_EQ(info->domain_attr->threading, FI_THREAD_DOMAIN);
	CHECK_EQ(info->domain_attr->mr_mode, 0);
	CHECK(info->src_addr);
	return info;
}

/* MPICH takes a scalable endpoint whenever it sees FI_NAMED_RX_CTX, even for one context. */
static void open_contexts(struct rank *rank)
{
	struct assembly *fi = &rank->fi;
	const uint64_t caps = FI_TAGGED | FI_MSG | FI_RMA | FI_ATOMIC | FI_NAMED_RX_CTX;
	struct fi_tx_attr tx = *fi->info->tx_attr;
	struct fi_rx_attr rx = *fi->info->rx_attr;
	tx.caps = caps;
	rx.caps = caps | FI_DIRECTED_RECV | FI_MULTI_RECV | REMOTE_ACCESS;
	CHECK(fi->info->caps & FI_NAMED_RX_CTX);
	OK(fi_enable(fi->ep));
	OK(fi_tx_context(fi->ep, 0, &tx, &fi->tx, NULL));
	OK(fi_ep_bind(fi->tx, &fi->cq->fid, FI_SEND | FI_SELECTIVE_COMPLETION));
	OK(fi_ep_bind(fi->tx, &rank->rma_counter->fid, FI_READ | FI_WRITE));
	OK(fi_enable(fi->tx));
	OK(fi_rx_context(fi->ep, 0, &rx, &fi->rx, NULL));
	OK(fi_ep_bind(fi->rx, &fi->cq->fid, FI_RECV));
	OK(fi_enable(fi->rx));
}

static struct rank start(struct peer other)
{
	struct fi_info *info = find();
	struct rank rank = {.fi = assemble(info, (struct assembly_spec){
		.cq.format = FI_CQ_FORMAT_TAGGED, .av_type = FI_AV_TABLE, .scalable = true})};
	struct fi_cntr_attr counter = {.events = FI_CNTR_EVENTS_COMP, .wait_obj = FI_WAIT_UNSPEC};
	size_t minimum = 16 * KIB;
	fi_freeinfo(info);
	OK(fi_cntr_open(rank.fi.domain, &counter, &rank.rma_counter, NULL));
	open_contexts(&rank);

	/* To MPICH, 0 means "not inserted" for every rank but its own. */
	CHECK(assembly_name(&rank.fi).len <= FI_NAME_MAX);
	CHECK_EQ(assembly_insert(&rank.fi, assembly_name(&rank.fi)), 0);
	CHECK_EQ(rank.other = assembly_meet(&rank.fi, other), 1);

	OK(fi_setopt(&rank.fi.rx->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &minimum, sizeof minimum));
	rank.first_buffer = buffer_of(BUFFERS * 2 * MIB);
	for (int i = 0; i < BUFFERS; i++) {
		struct iovec segment = {rank.first_buffer + i * 2 * MIB, 2 * MIB};
		struct fi_msg message = {&segment, NULL, 1, FI_ADDR_UNSPEC, segment.iov_base, 0};
		OK(fi_recvmsg(rank.fi.rx, &message, FI_MULTI_RECV | FI_COMPLETION));
	}
	return rank;
}

/* With receives still posted, and with no barrier or flush before it. */
static void finalize(struct rank *rank)
{
	close_endpoint(&rank->fi);
	OK(fi_close(&rank->rma_counter->fid));
	dismantle(&rank->fi);
}

static void send_messages(struct peer parent, void *unused)
{
	(void)unused;
	struct rank rank = start(parent);
	struct iovec segment = {pattern_of(MIB, 1), MIB};
	struct fi_msg_tagged synchronous = {&segment, NULL, 1, rank.other, 1, 0, &segment, 7};
	barrier(parent);
	POST(fi_tsendmsg(rank.fi.tx, &synchronous,
			 FI_COMPLETION | FI_MATCH_COMPLETE | FI_REMOTE_CQ_DATA));
	NEXT(&rank.fi, &segment);
	POST(fi_tinjectdata(rank.fi.tx, segment.iov_base, 16, 7, rank.other, 2));
	POST(fi_inject(rank.fi.tx, "active", 7, rank.other));
	finalize(&rank);
}

TEST(probes_receives_and_a_sender_that_leaves_at_once)
{
	struct peer sender = start_peer(send_messages, NULL);
	struct rank rank = start(sender);
	struct fi_context2 context;
	struct fi_msg_tagged probe = {NULL, NULL, 0, rank.other, 1, PROTOCOL_BITS, &context, 0};
	struct iovec segment = {buffer_of(MIB), MIB};
	struct fi_cq_err_entry entry;

	OK(fi_trecvmsg(rank.fi.rx, &probe, FI_PEEK | FI_COMPLETION));
	NEXT_ERROR(&rank.fi, &context, FI_ENOMSG);
	OK(fi_trecv(rank.fi.rx, segment.iov_base, 8, NULL, rank.other, 3, PROTOCOL_BITS, &segment));
	fi_cancel(&rank.fi.rx->fid, &segment);
	NEXT_ERROR(&rank.fi, &segment, FI_ECANCELED);

	barrier(sender);
	WAIT_UNTIL((OK(fi_trecvmsg(rank.fi.rx, &probe, FI_PEEK | FI_CLAIM | FI_COMPLETION)),
		    poll_entry(&rank.fi, &entry) && !entry.err));
	CHECK_EQ(entry.len, MIB);
	CHECK_EQ(entry.data, 7);
	probe.msg_iov = &segment;
	probe.iov_count = 1;
	OK(fi_trecvmsg(rank.fi.rx, &probe, FI_CLAIM | FI_COMPLETION));
	NEXT(&rank.fi, &context);
	CHECK_PATTERN(segment.iov_base, MIB, 1);

	entry = NEXT(&rank.fi, rank.first_buffer);
	CHECK((entry.flags & FI_RECV) && !strcmp(entry.buf, "active"));
	join_peer(sender);
	OK(fi_trecv(rank.fi.rx, segment.iov_base, 8, NULL, rank.other, 2, PROTOCOL_BITS, &context));
	entry = NEXT_ERROR(&rank.fi, &context, FI_ETRUNC);
	CHECK(entry.len == 8 && entry.tag == 2 && entry.data == 7);
	finalize(&rank);
}

/* A dynamic window is the whole address space, so offsets are addresses. */
static void expose_window(struct peer parent, void *words)
{
	struct rank rank = start(parent);
	struct fid_mr *mr = register_buffer(&rank.fi, NULL, UINTPTR_MAX, REMOTE_ACCESS, WINDOW_KEY);
	barrier(parent);
	serve_until_peer_arrives(&rank.fi, parent);
	CHECK_EQ(((int64_t *)words)[0], 42);
	OK(fi_close(&mr->fid));
	finalize(&rank);
}

/* One more than was issued trips an assertion in MPICH, and so does any other result of a wait. */
static void flush(struct rank *rank, uint64_t issued)
{
	int result;
	WAIT_UNTIL((result = fi_cntr_wait(rank->rma_counter, issued, 0)) != -FI_ETIMEDOUT);
	OK(result);
	CHECK_EQ(fi_cntr_read(rank->rma_counter), issued);
}

TEST(a_dynamic_window_counts_each_operation_once)
{
	int64_t *words = buffer_of(MIB), forty = 40, two = 2, before = 0;
	struct peer target = start_peer(expose_window, words);
	struct rank rank = start(target);
	struct iovec rest = {pattern_of(MIB - 8, 1), MIB - 8};
	struct fi_rma_iov remote = {(uintptr_t)&words[1], rest.iov_len, WINDOW_KEY};
	struct fi_msg_rma rma = {&rest, NULL, 1, rank.other, &remote, 1, NULL, 0};
	struct fi_ioc operand = {&two, 1}, result = {&before, 1};
	struct fi_rma_ioc word = {(uintptr_t)words, 1, WINDOW_KEY};
	struct fi_msg_atomic sum = {&operand, NULL, 1, rank.other, &word, 1, FI_INT64, FI_SUM, NULL, 0};
	size_t limit;
	OK(fi_atomicvalid(rank.fi.tx, FI_INT64, FI_SUM, &limit));
	OK(fi_fetch_atomicvalid(rank.fi.tx, FI_INT64, FI_SUM, &limit));
	OK(fi_compare_atomicvalid(rank.fi.tx, FI_INT64, FI_CSWAP, &limit));

	barrier(target);
	POST(fi_inject_write(rank.fi.tx, &forty, 8, rank.other, (uintptr_t)words, WINDOW_KEY));
	POST(fi_writemsg(rank.fi.tx, &rma, FI_DELIVERY_COMPLETE));
	flush(&rank, 2);
	rest.iov_base = buffer_of(rest.iov_len);
	POST(fi_readmsg(rank.fi.tx, &rma, 0));
	POST(fi_fetch_atomicmsg(rank.fi.tx, &sum, &result, NULL, 1, FI_DELIVERY_COMPLETE));
	flush(&rank, 4);
	CHECK_EQ(before, 40);
	CHECK_PATTERN(rest.iov_base, rest.iov_len, 1);
	serve_until_peer_arrives(&rank.fi, target);
	join_peer(target);
	finalize(&rank);
}

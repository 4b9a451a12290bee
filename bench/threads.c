/* threads one|two|contexts: two workers on a core each, in that many processes, under FI_THREAD_SAFE.
 * Each streams 8-byte messages between two shm endpoints of its own. As threads, they share the domain
 * and the address vector, and with `contexts` two scalable endpoints as well. Prints the rate of the
 * first as "VALUE UNIT". */
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "endpoint.h"

static struct site site;
static _Thread_local struct couple couple;
static enum { STARTING, RUNNING, STOPPING } _Atomic *neighbour;

enum { CONTEXT_BITS = 1 };
static struct fid_ep *scalable[2];

static void open_scalables(void)
{
	struct fi_av_attr attr = {.type = FI_AV_TABLE, .rx_ctx_bits = CONTEXT_BITS};
	OK(fi_close(&site.av->fid));
	OK(fi_av_open(site.domain, &attr, &site.av, NULL));
	site.info->ep_attr->tx_ctx_cnt = site.info->ep_attr->rx_ctx_cnt = 2;
	for (int i = 0; i < 2; i++) {
		OK(fi_scalable_ep(site.domain, site.info, &scalable[i], NULL));
		OK(fi_scalable_ep_bind(scalable[i], &site.av->fid, 0));
		OK(fi_enable(scalable[i]));
		insert(&site, name_of(&(struct end){.ep = scalable[i]}));
	}
}

static void enable_context(struct end *end, uint64_t side)
{
	OK(fi_cq_open(site.domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_TAGGED}, &end->cq, NULL));
	OK(fi_ep_bind(end->ep, &end->cq->fid, side));
	OK(fi_enable(end->ep));
}

static void open_worker(int index)
{
	take_core(index);
	if (!scalable[0]) {
		couple = open_couple(&site);
		return;
	}
	couple = (struct couple){.to_a = 0, .to_b = fi_rx_addr(1, index, CONTEXT_BITS)};
	OK(fi_tx_context(scalable[0], index, NULL, &couple.a.ep, NULL));
	OK(fi_rx_context(scalable[1], index, NULL, &couple.b.ep, NULL));
	enable_context(&couple.a, FI_TRANSMIT);
	enable_context(&couple.b, FI_RECV);
	greet(&couple.a, &couple.b, couple.to_b);
}

static double stream(long count)
{
	uint64_t word;
	double start = now();
	for (uint64_t i = 0; i < (uint64_t)count; i++) {
		for (int w = 0; w < WINDOW; w++) {
			POST(&couple.b, fi_trecv(couple.b.ep, &word, 8, NULL, couple.to_a, 1, 0, NULL));
			POST(&couple.b, fi_tinject(couple.a.ep, &i, 8, couple.to_b, 1));
		}
		await(&couple.b, WINDOW);
		progress(&couple.a);
		if (word != i)
			DIE("wrong payload");
	}
	return (now() - start) / count / WINDOW;
}

static void *be_neighbour(void *unused)
{
	open_worker(1);
	*neighbour = RUNNING;
	while (*neighbour == RUNNING)
		stream(64);
	close_couple(&couple);
	return unused;
}

int main(int argc, char **argv)
{
	if (argc != 2 || !(is(argv[1], "one") || is(argv[1], "two") || is(argv[1], "contexts")))
		DIE("usage: threads one|two|contexts");
	bool threaded = !is(argv[1], "two");
	pthread_t thread;
	neighbour = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	bool is_neighbour = !threaded && !fork_dependant();
	/* Before fi_getinfo, which reads the environment. */
	setenv("FI_SEP_SHARDS", "2", 0);
	site = open_site("shm", TAGGED_CAPS, FI_THREAD_SAFE);
	prove_library();
	if (is(argv[1], "contexts"))
		open_scalables();
	if (is_neighbour) {
		be_neighbour(NULL);
	} else {
		if (threaded)
			OK(pthread_create(&thread, NULL, be_neighbour, NULL));
		open_worker(0);
		while (*neighbour == STARTING)
			sched_yield();
		report_messages("rate", 8, measure(stream, alone));
		*neighbour = STOPPING;
		if (threaded)
			OK(pthread_join(thread, NULL));
		close_couple(&couple);
	}
	for (int i = 0; i < 2 && scalable[i]; i++)
		OK(fi_close(&scalable[i]->fid));
	close_site(&site);
	await_dependants();
	return EXIT_SUCCESS;
}

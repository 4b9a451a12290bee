/* Opening and closing fabrics and domains. */
#include "place.h"

#include <dirent.h>
#include <netinet/in.h>

TEST(a_fabric_is_found_by_its_providers_name, .quick = true)
{
	struct place place = OPEN_PLACE();
	struct fi_fabric_attr attr = *place.info->fabric_attr;
	struct fid_fabric *fabric;
	OK(fi_fabric2(place.info, &fabric, 0, &attr));
	CHECK_EQ(fabric->fid.fclass, FI_CLASS_FABRIC);
	CHECK(fabric->fid.context == &attr);
	CHECK_EQ(fabric->api_version, fi_version());
	CLOSE(fabric);
	RETURNS(fi_fabric2(place.info, &fabric, BAD_FLAG, NULL), -FI_EBADFLAGS);
	RETURNS(fi_fabric2(NULL, &fabric, 0, NULL), -FI_EINVAL);
	RETURNS(fi_fabric(NULL, &fabric, NULL), -FI_EINVAL);
	RETURNS(fi_fabric(&attr, NULL, NULL), -FI_EINVAL);
	attr.prov_name = "ofi_rxm;tcp";
	OK(fi_fabric(&attr, &fabric, NULL));
	CLOSE(fabric);
	attr.prov_name = "nonesuch";
	RETURNS(fi_fabric(&attr, &fabric, NULL), -FI_ENODEV);
	attr.prov_name = NULL;
	RETURNS(fi_fabric(&attr, &fabric, NULL), -FI_EINVAL);
	close_place(place);
}

TEST(a_bad_description_opens_no_domain)
{
	struct place place = OPEN_PLACE();
	struct fid_domain *domain;
	RETURNS(fi_domain(place.fabric, NULL, &domain, NULL), -FI_EINVAL);
	RETURNS(fi_domain(place.fabric, place.info, NULL, NULL), -FI_EINVAL);
	RETURNS(fi_domain2(place.fabric, place.info, &domain, BAD_FLAG, NULL), -FI_EBADFLAGS);
	for (int fault = 0; fault < 6; fault++) {
		struct fi_info info = *place.info;
		struct fi_domain_attr attr = *info.domain_attr;
		struct fi_fabric_attr fabric = *info.fabric_attr;
		info.domain_attr = &attr;
		info.fabric_attr = &fabric;
		if (fault == 0)
			attr.data_progress = 99;
		if (fault == 1)
			attr.threading = 99;
		if (fault == 2)
			info.addr_format = FI_ADDR_EFA;
		if (fault == 3)
			fabric.prov_name = provider_is("shm") ? "tcp" : "shm";
		if (fault == 4) {
			info.src_addr = provider_is("shm") ? "no scheme://x" : "no address";
			info.src_addrlen = strlen(info.src_addr) + 1;
		}
		if (fault == 5)
			attr.auth_key = buffer_of(KIB), attr.auth_key_size = KIB;
		note("fault %d", fault);
		RETURNS(fi_domain(place.fabric, &info, &domain, NULL), -FI_EINVAL);
	}
	close_place(place);
}

TEST(a_parent_outlives_each_kind_of_child, .quick = true)
{
	struct place place = OPEN_PLACE();
	struct fid_mr *region;
	struct fid_poll *set;
	OK(fi_mr_reg(place.domain, &place, sizeof place, FI_REMOTE_READ, 0, 1, 0, &region, NULL));
	OK(fi_poll_open(place.domain, &(struct fi_poll_attr){0}, &set));
	struct fid *children[] = {&OPEN(av, place.domain)->fid, &OPEN(cq, place.domain)->fid,
				  &OPEN(cntr, place.domain)->fid, &region->fid, &set->fid};
	for (size_t i = 0; i < COUNT_OF(children); i++) {
		RETURNS(fi_close(&place.domain->fid), -FI_EBUSY);
		OK(fi_close(children[i]));
	}
	RETURNS(fi_close(&place.fabric->fid), -FI_EBUSY);
	struct fid_eq *events = OPEN(eq, place.fabric);
	OK(fi_domain_bind(place.domain, &events->fid, 0));
	RETURNS(fi_domain_bind(place.domain, &events->fid, 0), -FI_EINVAL);
	RETURNS(fi_close(&events->fid), -FI_EBUSY);
	CLOSE(place.domain);
	RETURNS(fi_close(&place.fabric->fid), -FI_EBUSY);
	CLOSE(events);
	CLOSE(place.fabric);
	fi_freeinfo(place.info);
}

TEST(a_refused_close_says_why, .once = true)
{
	setenv("FI_LOG_LEVEL", "warn", 1);
	struct place place = OPEN_PLACE();
	capture_stderr();
	RETURNS(fi_close(&place.fabric->fid), -FI_EBUSY);
	CHECK_CONTAINS(captured_stderr(), "cannot close the fabric: 1 open object");
	close_place(place);
}

TEST(slots_refuse_the_wrong_object_and_none_is_null, .once = true)
{
	struct place place = OPEN_PLACE();
	struct fid_cq *queue = OPEN(cq, place.domain);
	struct fid_av *vector = OPEN(av, place.domain);
	struct fid_cntr *counter = OPEN(cntr, place.domain);
	struct fid_eq *events = OPEN(eq, place.fabric);
	RETURNS(queue->ops->read((void *)vector, &(struct fi_cq_entry){0}, 1), -FI_EINVAL);
	RETURNS(queue->ops->read(NULL, &(struct fi_cq_entry){0}, 1), -FI_EINVAL);
	RETURNS(queue->fid.ops->close(&vector->fid), -FI_EINVAL);
	RETURNS(counter->ops->add((void *)queue, 1), -FI_EINVAL);
	RETURNS(fi_domain_bind(place.domain, &queue->fid, 0), -FI_EINVAL);
	RETURNS(fi_domain_bind(place.domain, NULL, 0), -FI_EINVAL);
	RETURNS(fi_av_bind(vector, &queue->fid, 0), -FI_EINVAL);

	struct fid *objects[] = {&queue->fid, &vector->fid, &counter->fid, &events->fid,
				 &place.domain->fid, &place.fabric->fid};
	for (size_t i = 0; i < COUNT_OF(objects); i++) {
		void *ops;
		note("object %zu", i);
		RETURNS(fi_open_ops(objects[i], "nonesuch", 0, &ops, NULL), -FI_ENOSYS);
		RETURNS(fi_set_ops(objects[i], "nonesuch", 0, &ops, NULL), -FI_ENOSYS);
		RETURNS(fi_control(objects[i], 9999, NULL), -FI_ENOSYS);
		/* Each has a table after its fid: a size, then functions. */
		size_t *table = (size_t *)((struct fid_av *)objects[i])->ops;
		for (size_t slot = 1; slot < table[0] / sizeof *table; slot++)
			CHECK(table[slot]);
		OK(fi_close(objects[i]));
	}
	fi_freeinfo(place.info);
}

TEST(options_sent_through_an_endpoints_table_are_recognised, .once = true)
{
	struct place place = OPEN_PLACE();
	/* What libfabric's own fi_setopt and fi_getopt do with any handle. */
	struct fi_ops_ep *ops = ((struct fid_ep *)place.domain)->ops;
	const int levels[] = {FI_OPT_ENDPOINT, FI_OPT_DOMAIN, 7, -1};
	const int names[] = {FI_OPT_MIN_MULTI_RECV, 4000, -(0xefa << 16) + 3};
	size_t value = 1, len = sizeof value;
	for (size_t i = 0; i < COUNT_OF(levels) * COUNT_OF(names); i++) {
		int level = levels[i / COUNT_OF(names)], name = names[i % COUNT_OF(names)];
		note("level %d, name %d", level, name);
		RETURNS(ops->setopt(&place.domain->fid, level, name, &value, len), -FI_ENOPROTOOPT);
		RETURNS(ops->getopt(&place.domain->fid, level, name, &value, &len), -FI_ENOPROTOOPT);
		RETURNS(fi_setopt(&place.domain->fid, level, name, &value, len), -FI_ENOPROTOOPT);
		RETURNS(fi_getopt(&place.domain->fid, level, name, &value, &len), -FI_ENOPROTOOPT);
	}
	RETURNS(fi_set_val(&place.domain->fid, 4000, &value), -FI_ENOPROTOOPT);
	RETURNS(fi_get_val(&place.domain->fid, 4000, &value), -FI_ENOPROTOOPT);
	RETURNS(fi_endpoint(place.domain, NULL, &(struct fid_ep *){NULL}, NULL), -FI_EINVAL);
	RETURNS(fi_endpoint(place.domain, place.info, NULL, NULL), -FI_EINVAL);
	RETURNS(fi_cq_open(place.domain, NULL, &(struct fid_cq *){NULL}, NULL), -FI_EINVAL);
	RETURNS(fi_cq_open(place.domain, &(struct fi_cq_attr){0}, NULL, NULL), -FI_EINVAL);
	close_place(place);
}

/* The progress thread's folder in /proc, or NULL if there is no such thread. */
static const char *progress_thread(void)
{
	static char folder[300];
	const char *found = NULL;
	DIR *threads = opendir("/proc/self/task");
	CHECK(threads);
	for (struct dirent *entry; !found && (entry = readdir(threads));) {
		char path[400], name[32] = "";
		snprintf(folder, sizeof folder, "/proc/self/task/%s", entry->d_name);
		snprintf(path, sizeof path, "%s/comm", folder);
		FILE *file = fopen(path, "r");
		if (file && fscanf(file, "%31s", name) == 1 && !strcmp(name, "weft-progress"))
			found = folder;
		if (file)
			fclose(file);
	}
	closedir(threads);
	return found;
}

static bool progress_thread_sleeps(void)
{
	char path[400], state = 0;
	snprintf(path, sizeof path, "%s/stat", progress_thread());
	FILE *file = fopen(path, "r");
	CHECK(file && fscanf(file, "%*d %*s %c", &state) == 1);
	fclose(file);
	return state == 'S';
}

TEST(the_progress_thread_starts_on_need_sleeps_when_idle_and_ends_with_its_domain)
{
	struct place place = OPEN_PLACE(.progress = FI_PROGRESS_AUTO);
	struct node *manual = OPEN_NODE();
	CHECK(!progress_thread());
	close_place(place);

	struct node *automatic = OPEN_NODE(.progress = FI_PROGRESS_AUTO);
	WAIT_UNTIL(progress_thread());
	check_transfer(HERE, manual, insert_name(manual, name_of(automatic)), automatic, MIB);
	WAIT_UNTIL(progress_thread_sleeps());
	close_node(automatic);
	WAIT_UNTIL(!progress_thread());
}

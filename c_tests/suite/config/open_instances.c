/* Answers and hints that refer to open fabrics and domains. */
#include "test.h"

static struct fi_info *ask(struct fi_info *hints)
{
	struct fi_info *answers;
	OK(fi_getinfo(FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), NULL, NULL, 0, hints, &answers));
	return answers;
}

static void check_first_answer(struct fi_info *hints, struct fid_fabric *fabric,
			       struct fid_domain *domain)
{
	struct fi_info *answers = ask(hints);
	CHECK(answers->fabric_attr->fabric == fabric);
	CHECK(answers->domain_attr->domain == domain);
	fi_freeinfo(answers);
}

TEST(an_answer_refers_to_the_oldest_open_instances, .quick = true)
{
	struct fi_info *hints = hints_for(&(struct node_spec){0});
	check_first_answer(hints, NULL, NULL);
	struct node *first = OPEN_NODE(), *second = OPEN_NODE();
	check_first_answer(hints, first->fabric, first->domain);
	close_node(first);
	check_first_answer(hints, second->fabric, second->domain);
	hints->caps |= FI_RMA;
	check_first_answer(hints, second->fabric, NULL);
	close_node(second);
	check_first_answer(hints, NULL, NULL);
	fi_freeinfo(hints);
}

TEST(hints_that_refer_to_an_instance_get_only_its_answers)
{
	OPEN_NODE();
	struct node *node = OPEN_NODE();
	for (int by_domain = 0; by_domain < 2; by_domain++) {
		struct fi_info *hints = fi_allocinfo();
		if (by_domain)
			hints->domain_attr->domain = node->domain;
		else
			hints->fabric_attr->fabric = node->fabric;
		struct fi_info *answers = ask(hints);
		for (struct fi_info *it = answers; it; it = it->next) {
			CHECK(it->fabric_attr->fabric == node->fabric);
			CHECK(!strcmp(it->fabric_attr->prov_name, provider));
			CHECK(!strcmp(it->fabric_attr->name, node->info->fabric_attr->name));
			CHECK(!by_domain || it->domain_attr->domain == node->domain);
			CHECK(!by_domain || !strcmp(it->domain_attr->name, node->info->domain_attr->name));
		}
		fi_freeinfo(answers);
		fi_freeinfo(hints);
	}
}

TEST(an_old_answer_still_serves_as_hints, .once = true)
{
	struct node *node = OPEN_NODE(.provider = "tcp");
	struct fi_info *hints = hints_for(&(struct node_spec){.provider = "shm"});
	hints->fabric_attr->fabric = node->fabric;
	hints->domain_attr->domain = node->domain;
	check_first_answer(hints, NULL, NULL);
	close_node(node);
	strcpy(hints->fabric_attr->prov_name, "tcp");
	check_first_answer(hints, NULL, NULL);
	fi_freeinfo(hints);
}

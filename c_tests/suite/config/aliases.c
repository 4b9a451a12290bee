/* libfabric's provider names that the built-in providers serve. */

#include "config.h"

static struct fi_info *first_answer(struct fi_info *hints)
{
	static struct fi_info *list;
	fi_freeinfo(list);
	OK(fi_getinfo(FI_VERSION(1, 20), NULL, NULL, 0, hints, &list));
	fi_freeinfo(hints);
	return list;
}

TEST(every_alias_carries_data_and_talks_to_tcp, ONLY_ON("tcp", "they are its names"))
{
	const char *names[] = {"sockets", "net", "udp;ofi_rxd", "tcp;ofi_rxm", "net;ofi_rxm"};
	struct node *plain = OPEN_NODE();
	for (size_t i = 0; i < COUNT_OF(names); i++) {
		note("%s", names[i]);
		struct node *node = OPEN_NODE(.provider = names[i]);
		CHECK_TEXT(node->info->fabric_attr->prov_name, names[i]);
		char *sent = pattern_of(MIB, i), *received = buffer_of(MIB);
		POST(tagged_receive(plain, FI_ADDR_UNSPEC, received, MIB, 1, 0));
		POST(tagged_send(node, insert_name(node, name_of(plain)), sent, MIB, 1, 0));
		AWAIT(plain, received);
		AWAIT(node, sent);
		CHECK_PATTERN(received, MIB, i);
	}
}

TEST(each_has_its_protocol, .once = true)
{
	CHECK_EQ(first_answer(rdm_hints("tcp;ofi_rxm"))->ep_attr->protocol, FI_PROTO_RXM);
	CHECK_EQ(first_answer(rdm_hints("UDP;ofi_rxd"))->ep_attr->protocol, FI_PROTO_RXD);
	CHECK_EQ(first_answer(rdm_hints("sockets"))->ep_attr->protocol, FI_PROTO_SOCK_TCP);
	CHECK_EQ(first_answer(rdm_hints("net"))->ep_attr->protocol, FI_PROTO_XNET);
}

TEST(sockets_makes_progress_by_itself_unless_told_not_to, .once = true)
{
	CHECK_EQ(first_answer(rdm_hints("sockets"))->domain_attr->data_progress, FI_PROGRESS_AUTO);
	struct fi_info *hints = rdm_hints("sockets");
	hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
	CHECK_EQ(first_answer(hints)->domain_attr->data_progress, FI_PROGRESS_MANUAL);
}

TEST(the_answer_to_no_name_ends_with_the_rxm_names_and_has_no_other_alias, .once = true)
{
	const char *names = answers(NULL, 0, rdm_hints("^verbs"), false);
	CHECK_TEXT(names, "hybrid tcp shm tcp;ofi_rxm");
	CHECK_TEXT(answers(NULL, 0, rdm_hints("TCP"), false), "tcp");
	CHECK_TEXT(answers(NULL, 0, rdm_hints("^verbs;^ofi_rxm"), false), "hybrid tcp shm");
}

TEST(the_filter_brings_an_alias_into_a_survey, .once = true)
{
	setenv("FI_PROVIDER", "sockets,udp", 1);
	CHECK_TEXT(answers(NULL, 0, NULL, false), "udp sockets udp;ofi_rxd");
	CHECK_TEXT(answers(NULL, 0, rdm_hints(NULL), false), "sockets udp;ofi_rxd");
}

TEST(layered_verbs_has_virtual_addresses_and_its_own_keys, ONLY_ON("verbs", "it is its name"))
{
	const int basic = FI_MR_VIRT_ADDR | FI_MR_PROV_KEY;
	struct fi_info *hints = rdm_hints("verbs;ofi_rxm");
	hints->domain_attr->mr_mode = basic | FI_MR_ENDPOINT;
	CHECK_EQ(first_answer(hints)->domain_attr->mr_mode, basic);
	CHECK_EQ(first_answer(rdm_hints("verbs;ofi_rxm"))->domain_attr->mr_mode, 0);
	CHECK_CONTAINS(answers(NULL, 0, rdm_hints(NULL), false), "verbs;ofi_rxm");
}

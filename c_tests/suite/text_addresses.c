/* Every form of address that a program may give as text, wherever it may give one. */
#include "endpoints/connection.h"

#include <arpa/inet.h>
#include <sys/mman.h>

#define ON_IP ONLY_ON(IP_PROVIDERS, "it names loopback addresses")
#define ON_SHM ONLY_ON("shm", "only shm has names")

static const char *text_of(const struct sockaddr_in *address)
{
	const struct sockaddr_in6 *six = (const void *)address;
	char ip[INET6_ADDRSTRLEN], *text = buffer_of(64);
	if (!address)
		return "none";
	CHECK(inet_ntop(address->sin_family,
			address->sin_family == AF_INET ? (void *)&address->sin_addr : &six->sin6_addr,
			ip, sizeof ip));
	sprintf(text, "%s %d", ip, ntohs(address->sin_port));
	return text;
}

static void check_text(const char *got, const char *expected)
{
	if (strcmp(got, expected))
		FAIL("got \"%s\", not \"%s\"", got, expected);
}

/* The address of the first answer, at the end that the flags name. */
static const char *discovered(const char *node, const char *service, uint64_t flags)
{
	struct fi_info *hints = hints_for(&(struct node_spec){0}), *info;
	note("node %s, service %s", node ? node : "NULL", service ? service : "NULL");
	int result = fi_getinfo(fi_version(), node, service, flags, hints, &info);
	fi_freeinfo(hints);
	if (result == -FI_ENODATA)
		return "refused";
	OK(result);
	const char *text = text_of(flags & FI_SOURCE ? info->src_addr : info->dest_addr);
	fi_freeinfo(info);
	return text;
}

static struct name name_from(const char *text)
{
	struct name name = {.len = strlen(text) + 1};
	strcpy(name.bytes, text);
	return name;
}

static const char *entry_of(struct node *node, fi_addr_t addr)
{
	struct sockaddr_storage address;
	OK(fi_av_lookup(node->av, addr, &address, &(size_t){sizeof address}));
	return text_of((void *)&address);
}

TEST(each_part_of_a_string_address_is_optional, ON_IP, .quick = true)
{
	const char *forms[][3] = {
		/* The node, and what it means as a destination and as a source. */
		{"fi_sockaddr_in://127.0.0.1:7000", "127.0.0.1 7000", "127.0.0.1 7000"},
		{"fi_sockaddr_in://127.0.0.1", "127.0.0.1 0", "127.0.0.1 0"},
		{"fi_sockaddr_in://127.0.0.1:", "127.0.0.1 0", "127.0.0.1 0"},
		{"fi_sockaddr_in://:7000", "127.0.0.1 7000", "0.0.0.0 7000"},
		{"fi_sockaddr_in://localhost:7000", "127.0.0.1 7000", "127.0.0.1 7000"},
		{"FI_SOCKADDR://127.0.0.1:7000/a/b?qos=3&c=d", "127.0.0.1 7000", "127.0.0.1 7000"},
		{"fi_sockaddr_in6://[::1]:7000?qos=3", "::1 7000", "::1 7000"},
		{"fi_sockaddr_in6://[::1]", "::1 0", "::1 0"},
		{"fi_sockaddr_in6://:7000", "::1 7000", ":: 7000"},
		{"fi_sockaddr_in6://", "none", "::1 0"},
		{"fi_sockaddr_in", "none", "127.0.0.1 0"},
		{"::ffff:127.0.0.1", "127.0.0.1 0", "127.0.0.1 0"},
		{"fi_sockaddr_in://[::1]:7000", "refused", "refused"},
		{"fi_sockaddr_in6://::1:7000", "refused", "refused"},
		{"fi_sockaddr_in://127.0.0.1:70000", "refused", "refused"},
		{"fi_shm://name", "refused", "refused"},
	};
	for (size_t i = 0; i < COUNT_OF(forms); i++) {
		check_text(discovered(forms[i][0], NULL, 0), forms[i][1]);
		check_text(discovered(forms[i][0], NULL, FI_SOURCE), forms[i][2]);
	}
	check_text(discovered("fi_sockaddr_in://127.0.0.1", "9", 0), "127.0.0.1 9");
	check_text(discovered("fi_sockaddr_in://localhost:9", NULL, FI_NUMERICHOST), "refused");
}

TEST(a_wildcard_source_stays_one, ON_IP, .quick = true)
{
	check_text(discovered(NULL, "7000", FI_SOURCE), "0.0.0.0 7000");
	check_text(discovered("0.0.0.0", NULL, FI_SOURCE), "0.0.0.0 0");
	check_text(discovered("::", "7000", FI_SOURCE), ":: 7000");
}

TEST(an_endpoint_at_a_wildcard_has_a_name_that_peers_can_use, ON_IP)
{
	const char *wildcards[] = {NULL, "0.0.0.0", "::"};
	for (size_t i = 0; i < COUNT_OF(wildcards); i++) {
		OPEN_PAIR(a, b, .host = wildcards[i], .service = "0");
		TRANSFER(a, b, 8);
	}
}

TEST(connecting_to_a_wildcard_reaches_this_host, ON_IP)
{
	struct listener listener = open_listener();
	struct sockaddr_in any;
	memcpy(&any, listener.name.bytes, sizeof any);
	any.sin_addr.s_addr = INADDR_ANY;
	struct end client = OPEN_END(NULL);
	OK(fi_connect(client.ep, &any, NULL, 0));
	accept_next(listener, (struct node_spec){0});
	AWAIT_EVENT(client.eq, FI_CONNECTED);
	close_listener(listener);
}

TEST(hints_and_setname_take_string_addresses, ON_IP)
{
	struct name hinted = name_from("fi_sockaddr_in://localhost?qos=3");
	struct name set = name_from("fi_sockaddr_in://127.0.0.1/field");
	struct node *a = OPEN_NODE(.name = &hinted), *b = OPEN_NODE(.disabled = true);
	check_text(text_of(a->info->src_addr), "127.0.0.1 0");
	OK(fi_setname(&b->ep->fid, set.bytes, set.len));
	OK(fi_enable(b->ep));
	b->addr = insert_name(a, name_of(b));
	TRANSFER(a, b, 8);
}

TEST(a_vector_takes_string_addresses_as_nodes, ON_IP)
{
	struct node *node = OPEN_NODE();
	RETURNS(fi_av_insertsvc(node->av, "fi_sockaddr://localhost:9?qos=3", NULL, NULL, 0, NULL), 1);
	RETURNS(fi_av_insertsvc(node->av, "fi_sockaddr_in://:10", NULL, NULL, 0, NULL), 1);
	RETURNS(fi_av_insertsym(node->av, "fi_sockaddr_in://127.0.0.1:20", 2, NULL, 2, NULL, 0, NULL), 4);
	const char *entries[] = {"127.0.0.1 9",	 "127.0.0.1 10", "127.0.0.1 20",
				 "127.0.0.1 21", "127.0.0.2 20", "127.0.0.2 21"};
	for (size_t i = 0; i < COUNT_OF(entries); i++)
		check_text(entry_of(node, i), entries[i]);
}

TEST(either_family_can_be_printed_and_ipv4_fits_an_ipv6_vector, ON_IP)
{
	struct node *four = OPEN_NODE(.host = "127.0.0.1"), *six = OPEN_NODE(.host = "::1");
	char text[64];
	CHECK(fi_av_straddr(four->av, name_of(six).bytes, text, &(size_t){sizeof text}));
	CHECK_CONTAINS(text, "fi_sockaddr_in6://[::1]:");
	CHECK_CONTAINS(entry_of(six, insert_name(six, name_of(four))), "127.0.0.1 ");
}

TEST(a_shm_name_may_have_any_scheme_or_none_and_be_long, ON_SHM, .quick = true)
{
	const char *forms[][2] = {{"%s%d", "fi_shm://%s%d"}, {"mine://%s%d", "%s%d"},
				  {"fi_ns://%200s%d", "other://%200s%d"}};
	for (size_t i = 0; i < COUNT_OF(forms); i++) {
		struct node *a = OPEN_NODE(), *b = OPEN_NODE(.disabled = true);
		char own[256], known[256], printed[256], stem[] = {'a' + i, 0};
		snprintf(own, sizeof own, forms[i][0], stem, getpid());
		snprintf(known, sizeof known, forms[i][1], stem, getpid());
		OK(fi_setname(&b->ep->fid, own, strlen(own) + 1));
		OK(fi_enable(b->ep));
		RETURNS(fi_av_insert(a->av, known, 1, &b->addr, 0, NULL), 1);
		TRANSFER(a, b, 8);
		CHECK_EQ(insert_name(a, name_of(b)), b->addr);
		check_text(fi_av_straddr(a->av, own, printed, &(size_t){sizeof printed}), own);
	}
}

/* Read as a pointer, such a name may lie in a range that CUDA has reserved. */
TEST(a_short_name_is_not_followed_into_reserved_memory, ON_SHM)
{
	union { char text[8]; uintptr_t word; } name = {"abcde"};
	void *page = (void *)(name.word & -(uintptr_t)getpagesize());
	void *placed = mmap(page, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0);
	/* AddressSanitizer has reserved it already. */
	CHECK(placed == page || errno == EEXIST);
	struct node *a = OPEN_NODE(), *b = OPEN_NODE(.host = "fi_ns://abcde");
	RETURNS(fi_av_insert(a->av, &name, 1, &b->addr, 0, NULL), 1);
	TRANSFER(a, b, 8);
}

TEST(only_the_scheme_fi_shm_gives_way_when_its_name_is_taken, ON_SHM)
{
	char preferred[64], fixed[64];
	sprintf(preferred, "fi_shm://preferred%d", getpid());
	sprintf(fixed, "fi_ns://fixed%d", getpid());
	OPEN_PAIR(first, second, .host = preferred);
	check_text(name_of(first).bytes, preferred);
	TRANSFER(first, second, 8);
	struct node *owner = OPEN_NODE(.host = fixed);
	RETURNS(fi_endpoint(owner->domain, owner->info, &(struct fid_ep *){0}, NULL), -FI_EADDRINUSE);
}

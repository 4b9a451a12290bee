#include "connection.h"

static fid_t wanted_handle;

static void ask_for_connections(struct fi_info *hints)
{
	hints->ep_attr->type = FI_EP_MSG;
	hints->handle = wanted_handle;
}

static struct fid_eq *open_events(struct fid_fabric *fabric)
{
	struct fid_eq *eq;
	OK(fi_eq_open(fabric, &(struct fi_eq_attr){.wait_obj = FI_WAIT_FD}, &eq, NULL));
	return eq;
}

struct listener open_listener(void)
{
	return open_listener_of(provider);
}

struct listener open_listener_of(const char *provider_name)
{
	struct listener listener = {.name.len = sizeof listener.name.bytes};
	wanted_handle = NULL;
	struct fi_info *hints =
		hints_for(&(struct node_spec){.provider = provider_name, .edit_hints = ask_for_connections});
	OK(fi_getinfo(FI_VERSION(FI_MAJOR_VERSION, FI_MINOR_VERSION), local_host(), NULL, FI_SOURCE,
		      hints, &listener.info));
	fi_freeinfo(hints);
	OK(fi_fabric(listener.info->fabric_attr, &listener.fabric, NULL));
	listener.eq = open_events(listener.fabric);
	OK(fi_passive_ep(listener.fabric, listener.info, &listener.pep, NULL));
	RETURNS(fi_listen(listener.pep), -FI_ENOEQ);
	OK(fi_pep_bind(listener.pep, &listener.eq->fid, 0));
	OK(fi_listen(listener.pep));
	OK(fi_getname(&listener.pep->fid, listener.name.bytes, &listener.name.len));
	return listener;
}

void close_listener(struct listener listener)
{
	OK(fi_close(&listener.pep->fid));
	CHECK_NO_EVENT(listener.eq);
	OK(fi_close(&listener.eq->fid));
	OK(fi_close(&listener.fabric->fid));
	fi_freeinfo(listener.info);
}

struct end open_end(fid_t handle, struct node_spec spec)
{
	wanted_handle = handle;
	spec.edit_hints = ask_for_connections;
	spec.disabled = true;
	spec.host = local_host();
	struct node *node = open_node(&spec);
	struct end end = {node, node->ep, open_events(node->fabric)};
	close_with_node(node, &end.eq->fid);
	RETURNS(fi_enable(end.ep), -FI_ENOEQ);
	OK(fi_ep_bind(end.ep, &end.eq->fid, 0));
	return end;
}

struct event await_event(const char *where, struct fid_eq *eq, uint32_t kind)
{
	struct event event = {0};
	struct fi_eq_cm_entry *entry = buffer_of(sizeof *entry + sizeof event.data);
	uint32_t got;
	ssize_t len = RETRY(fi_eq_read(eq, &got, entry, sizeof *entry + sizeof event.data, 0));
	if (len == -FI_EAVAIL) {
		struct fi_eq_err_entry error = {0};
		fi_eq_readerr(eq, &error, 0);
		fail_at(where, "%s", fi_eq_strerror(eq, error.prov_errno, error.err_data, NULL, 0));
	}
	CHECK(len >= (ssize_t)sizeof *entry);
	check_equal(where, "the kind of event", got, kind);
	event = (struct event){.fid = entry->fid, .info = entry->info, .len = len - sizeof *entry};
	memcpy(event.data, entry->data, event.len);
	return event;
}

struct fi_eq_err_entry await_event_error(const char *where, struct fid_eq *eq, int err)
{
	struct fi_eq_cm_entry entry;
	struct fi_eq_err_entry error = {0};
	uint32_t kind;
	check_result(where, "fi_eq_read", RETRY(fi_eq_read(eq, &kind, &entry, sizeof entry, 0)),
		     -FI_EAVAIL);
	RETURNS(fi_eq_readerr(eq, &error, 0), sizeof error);
	check_equal(where, "the error", error.err, err);
	return error;
}

void check_no_event(const char *where, struct fid_eq *eq)
{
	struct fi_eq_cm_entry entry;
	uint32_t kind;
	drive_for(scaled(0.01));
	check_result(where, "fi_eq_read", fi_eq_read(eq, &kind, &entry, sizeof entry, 0), -FI_EAGAIN);
}

fid_t next_request(struct listener listener)
{
	struct event request = AWAIT_EVENT(listener.eq, FI_CONNREQ);
	fid_t handle = request.info->handle;
	fi_freeinfo(request.info);
	return handle;
}

struct end accept_next(struct listener listener, struct node_spec spec)
{
	struct end server = open_end(next_request(listener), spec);
	OK(fi_accept(server.ep, NULL, 0));
	CHECK(AWAIT_EVENT(server.eq, FI_CONNECTED).fid == &server.ep->fid);
	return server;
}

void connect_ends(struct end *client, struct end *server, struct node_spec spec)
{
	struct listener listener = open_listener();
	*client = open_end(NULL, spec);
	OK(fi_connect(client->ep, listener.name.bytes, NULL, 0));
	*server = accept_next(listener, spec);
	CHECK(AWAIT_EVENT(client->eq, FI_CONNECTED).fid == &client->ep->fid);
	close_listener(listener);
}

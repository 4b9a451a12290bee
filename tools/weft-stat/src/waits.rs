//! Who waits for whom, among the processes that were named.

use serde_json::{Value, json};

use crate::sample::rows;

/// Each receive that is tagged or names a sender, and each send that waits for its receive. An
/// untagged receive from anyone is a standing buffer.
pub fn find(processes: &[Value]) -> Vec<Value> {
    let endpoints = || {
        processes
            .iter()
            .flat_map(|process| rows(process, "endpoints").iter().map(move |it| (process, it)))
    };
    let side = |address: &Value| {
        let owner = endpoints().find(|(_, endpoint)| endpoint["address"] == *address);
        let process = owner.map_or(&Value::Null, |(process, _)| process);
        json!({ "address": address, "pid": process["pid"], "rank": process["rank"] })
    };
    let mut waits = Vec::new();
    for (process, endpoint) in endpoints() {
        let own = json!({ "address": endpoint["address"], "pid": process["pid"], "rank": process["rank"] });
        for receive in rows(endpoint, "posted") {
            let (queue, from) = (&receive["queue"], &receive["from"]);
            if queue == "untagged" && from == "any" {
                continue;
            }
            let is_near =
                |it: &&Value| it["queue"] == *queue && (from == "any" || it["from"] == *from);
            let unmatched: Vec<_> = rows(endpoint, "unexpected")
                .iter()
                .filter(is_near)
                .map(|it| json!({ "from": side(&it["from"]), "tag": it["tag"] }))
                .collect();
            waits.push(json!({
                "waiter": own, "for": side(from), "to": "send",
                "tag": receive["tag"], "age": receive["age"], "unmatched": unmatched,
            }));
        }
        for send in
            rows(endpoint, "transmits").iter().filter(|it| it["state"] == "awaiting a receive")
        {
            waits.push(json!({ "waiter": own, "for": side(&send["to"]), "to": "receive", "tag": send["tag"] }));
        }
    }
    waits
}

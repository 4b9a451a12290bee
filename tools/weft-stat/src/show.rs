//! The report as text.

use serde_json::Value;

use crate::sample::{LISTS, rows};

/// Of each list. `--json` has the rest.
const MOST_ROWS: usize = 20;
const MOST_UNMATCHED: usize = 3;

fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

fn name(side: &Value) -> String {
    match (&side["pid"], &side["rank"]) {
        (Value::Null, _) if side["address"] == "any" => "any peer".into(),
        (Value::Null, _) => plain(&side["address"]),
        (pid, Value::Null) => format!("pid {pid}"),
        (pid, rank) => format!("rank {rank} (pid {pid})"),
    }
}

fn rest(count: usize, shown: usize) -> Option<String> {
    (count > shown).then(|| format!("and {} more", count - shown))
}

fn table(all: &[Value]) -> Vec<String> {
    let shown: Vec<_> = all.iter().take(MOST_ROWS).filter_map(Value::as_object).collect();
    let mut lines = vec![String::new(); shown.len() + 1];
    for column in shown.iter().take(1).flat_map(|row| row.keys()) {
        let values = shown.iter().map(|row| row.get(column).map(plain).unwrap_or_default());
        let cells: Vec<_> = [column.clone()].into_iter().chain(values).collect();
        let width = cells.iter().map(String::len).max().unwrap_or(0);
        lines.iter_mut().zip(cells).for_each(|(line, cell)| *line += &format!("{cell:width$}  "));
    }
    lines.into_iter().chain(rest(all.len(), MOST_ROWS)).collect()
}

fn sentence(wait: &Value) -> String {
    let [to, tag] = ["to", "tag"].map(|key| plain(&wait[key]));
    let mut text =
        format!("{} waits for {} to {to} tag {tag}", name(&wait["waiter"]), name(&wait["for"]));
    if let Some(age) = wait["age"].as_f64() {
        text += &format!(", since {age:.1} s ago");
    }
    let unmatched = rows(wait, "unmatched");
    let describe = |it: &Value| format!("tag {} from {}", plain(&it["tag"]), name(&it["from"]));
    let held: Vec<_> = unmatched
        .iter()
        .take(MOST_UNMATCHED)
        .map(describe)
        .chain(rest(unmatched.len(), MOST_UNMATCHED))
        .collect();
    if held.is_empty() { text } else { format!("{text}; it holds, unmatched, {}", held.join(", ")) }
}

pub fn text(processes: &[Value], waits: &[Value]) -> String {
    let mut lines = Vec::new();
    for process in processes {
        let endpoints = rows(process, "endpoints");
        lines.push(format!("{}: {} endpoint(s)", name(process), endpoints.len()));
        for endpoint in endpoints {
            let fields =
                endpoint.as_object().into_iter().flatten().filter(|(_, it)| !it.is_array());
            let fields: Vec<_> = fields
                .map(|(key, it)| format!("{} {}", key.replace('_', " "), plain(it)))
                .collect();
            lines.push(format!("  {}", fields.join(", ")));
            for list in LISTS.into_iter().filter(|list| !rows(endpoint, list).is_empty()) {
                lines.push(format!("    {list}:"));
                lines.extend(table(rows(endpoint, list)).iter().map(|it| format!("      {it}")));
            }
        }
        lines.push(String::new());
    }
    let most = MOST_ROWS * processes.len();
    lines.extend(waits.iter().take(most).map(sentence).chain(rest(waits.len(), most)));
    lines.iter().map(|line| line.trim_end().to_owned() + "\n").collect()
}

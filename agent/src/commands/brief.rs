//! What `--brief` prints: a node's problems alone, which the kubectl plugin sums up over all nodes.

use crate::declaration::examination::Grade;

pub struct Problem<'a> {
    pub grade: Grade,
    /// A check, a feature or a kind of object.
    pub subject: &'a str,
    /// It names no time, so that nodes with one problem have one text.
    pub detail: String,
    pub fix: Option<&'a str>,
}

/// A line for each, with tabs between its fields.
pub fn text<'a>(problems: impl IntoIterator<Item = Problem<'a>>) -> String {
    let line = |Problem { grade, subject, detail, fix }: Problem| {
        let fields = [grade.label(), subject, &detail, fix.unwrap_or_default()];
        fields.map(|field| field.replace(char::is_control, " ")).join("\t") + "\n"
    };
    problems.into_iter().map(line).collect()
}

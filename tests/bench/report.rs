//! Tables and charts.

use std::fmt::{self, Write};
use std::time::Duration;

use nodeweir_lab::project;

#[derive(Clone, Copy)]
pub enum Figure {
    Time(Duration),
    Kibibytes(u64),
    Count(u64),
    /// `ratio` compares it with another contender.
    Compared {
        value: f64,
        unit: &'static str,
        ratio: f64,
    },
}

impl Figure {
    fn size(self) -> f64 {
        match self {
            Self::Time(time) => time.as_secs_f64(),
            Self::Kibibytes(count) | Self::Count(count) => count as f64,
            Self::Compared { value, .. } => value,
        }
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Time(time) if time < Duration::from_micros(1) => write!(f, "{} ns", time.as_nanos()),
            Self::Time(time) if time < Duration::from_micros(10) => write!(f, "{:.2} µs", time.as_secs_f64() * 1e6),
            Self::Time(time) if time < Duration::from_millis(1) => write!(f, "{} µs", time.as_micros()),
            Self::Time(time) if time < Duration::from_secs(1) => write!(f, "{:.1} ms", time.as_secs_f64() * 1e3),
            Self::Time(time) => write!(f, "{:.2} s", time.as_secs_f64()),
            Self::Kibibytes(count) => write!(f, "{:.1} MiB", count as f64 / 1024.0),
            Self::Count(count) => write!(f, "{count}"),
            Self::Compared { value, unit, ratio } => write!(f, "{value:.1} {unit} ({ratio:.2})"),
        }
    }
}

pub fn middle(times: impl IntoIterator<Item = Duration>) -> Duration {
    let mut times: Vec<_> = times.into_iter().collect();
    times.sort();
    times[times.len() / 2]
}

pub fn median(times: impl IntoIterator<Item = Duration>) -> Figure {
    Figure::Time(middle(times))
}

/// One contender's figures.
pub struct Column {
    name: String,
    figures: Vec<(&'static str, Figure)>,
}

impl Column {
    pub fn new(name: &str) -> Self {
        Self { name: name.into(), figures: Vec::new() }
    }

    pub fn add(&mut self, label: &'static str, figure: Figure) {
        eprintln!("{}: {label}: {figure}", self.name);
        self.figures.push((label, figure));
    }
}

fn heading(title: &str) -> String {
    format!("# {title}\n\nWritten by `make bench`; see [the method](../performance.md).\n\n")
}

/// A row for each case.
pub fn grid(file: &str, title: &str, corner: &str, rows: &[Column]) {
    let line = |first: &str, cells: Vec<String>| format!("| {first} | {} |\n", cells.join(" | "));
    let mut text = heading(title) + &line(corner, rows[0].figures.iter().map(|it| it.0.into()).collect());
    text += &format!("|{}\n", "---|".repeat(1 + rows[0].figures.len()));
    text.extend(rows.iter().map(|row| line(&row.name, row.figures.iter().map(|it| it.1.to_string()).collect())));
    println!("\n{text}");
    save(&format!("{file}.md"), text);
}

/// The first column is nodeweir's, and has every row. Smaller is better.
pub fn table(file: &str, title: &str, columns: &[Column]) {
    let has_others = columns.len() > 1;
    let mut text = heading(title) + "|";
    columns.iter().for_each(|column| write!(text, " | {}", column.name).unwrap());
    text += if has_others { " | Best other ÷ nodeweir |\n|" } else { " |\n|" };
    text += &"---|".repeat(1 + columns.len() + usize::from(has_others));
    for (row, &(label, ours)) in columns[0].figures.iter().enumerate() {
        let figures = || columns.iter().map(|column| column.figures.get(row).map(|it| it.1));
        write!(text, "\n| {label} |").unwrap();
        figures()
            .for_each(|figure| write!(text, " {} |", figure.map(|it| it.to_string()).unwrap_or_default()).unwrap());
        match figures().skip(1).flatten().map(Figure::size).reduce(f64::min) {
            Some(best) if ours.size() > 0.0 => write!(text, " {:.1} |", best / ours.size()).unwrap(),
            _ if has_others => text += " |",
            _ => {}
        }
    }
    println!("\n{text}\n");
    save(&format!("{file}.md"), text + "\n");
}

/// Bars for the first `rows`, each row on its own linear scale.
pub fn chart(file: &str, title: &str, columns: &[Column], rows: usize) {
    let (mut body, mut y) = (format!("<text x='10' y='22' font-size='16' font-weight='bold'>{title}</text>\n"), 30);
    for row in 0..rows {
        y += 24;
        writeln!(body, "<text x='10' y='{y}' font-weight='bold'>{}</text>", columns[0].figures[row].0).unwrap();
        let longest = columns.iter().map(|column| column.figures[row].1.size()).fold(0.0, f64::max);
        for (column, colour) in columns.iter().zip(["#0a7d55", "#8a94a6", "#b9c0cc"]) {
            y += 18;
            let figure = column.figures[row].1;
            let width = (400.0 * figure.size() / longest).max(1.0);
            writeln!(
                body,
                "<text x='20' y='{y}'>{}</text><rect x='210' y='{}' width='{width:.0}' height='14' fill='{colour}'/>\
                 <text x='{:.0}' y='{y}'>{figure}</text>",
                column.name,
                y - 12,
                216.0 + width
            )
            .unwrap();
        }
    }
    let head = format!(
        "xmlns='http://www.w3.org/2000/svg' width='700' height='{}' font-family='sans-serif' font-size='13'",
        y + 14
    );
    save(
        &format!("{file}.svg"),
        format!("<svg {head}>\n<rect width='100%' height='100%' fill='white'/>\n{body}</svg>\n"),
    );
}

fn save(name: &str, text: String) {
    let folder = project().join("docs/bench");
    std::fs::create_dir_all(&folder).and_then(|()| std::fs::write(folder.join(name), text)).unwrap();
}

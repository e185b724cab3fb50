//! Tables and charts. Each run of a part yields the same tables, and we publish their medians.

use std::fmt::Write;

use nodeweir_lab::project;

use crate::figure::{Figure, Spread};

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

enum Shape {
    /// A row for each case, under this heading.
    Grid(&'static str),
    /// A column for each case.
    Variants,
    /// The first column is nodeweir's, and has every row. Smaller is better. The first rows also make a chart.
    Contest { charted: usize },
}

/// What one run has measured.
pub struct Table {
    file: String,
    title: String,
    shape: Shape,
    cases: Vec<Column>,
}

impl Table {
    fn new(file: &str, title: &str, shape: Shape, cases: impl Into<Vec<Column>>) -> Self {
        Self { file: file.into(), title: title.into(), shape, cases: cases.into() }
    }

    pub fn grid(file: &str, title: &str, corner: &'static str, rows: impl Into<Vec<Column>>) -> Self {
        Self::new(file, title, Shape::Grid(corner), rows)
    }

    pub fn variants(file: &str, title: &str, columns: impl Into<Vec<Column>>) -> Self {
        Self::new(file, title, Shape::Variants, columns)
    }

    pub fn contest(file: &str, title: &str, columns: impl Into<Vec<Column>>) -> Self {
        Self::new(file, title, Shape::Contest { charted: 0 }, columns)
    }

    pub fn with_chart(self, charted: usize) -> Self {
        Self { shape: Shape::Contest { charted }, ..self }
    }

    fn figure(&self, case: usize, index: usize) -> Option<Figure> {
        self.cases[case].figures.get(index).map(|it| it.1)
    }

    /// The best other contender's figure over nodeweir's.
    fn lead(&self, index: usize) -> Option<Figure> {
        let others = (1..self.cases.len()).filter_map(|case| self.figure(case, index));
        let ours = self.figure(0, index).map(Figure::size).filter(|&ours| ours > 0.0)?;
        Some(Figure::Ratio(others.map(Figure::size).reduce(f64::min)? / ours))
    }
}

/// Takes the same table from each run.
pub fn publish(runs: &[&Table]) {
    let Table { file, title, shape, cases } = runs[0];
    let spread = |figure: &dyn Fn(&Table) -> Option<Figure>| Spread::of(runs.iter().filter_map(|run| figure(run)));
    let cell = |figure: &dyn Fn(&Table) -> Option<Figure>| spread(figure).map(|it| it.to_string()).unwrap_or_default();
    let line = |first: &str, figure: &dyn Fn(&Table, usize) -> Option<Figure>| {
        let cells = (0..cases[0].figures.len()).map(|index| cell(&|run| figure(run, index)));
        [first.into()].into_iter().chain(cells).collect::<Vec<String>>()
    };
    let corner = if let Shape::Grid(corner) = shape { corner } else { "" };
    let mut lines = vec![[corner].into_iter().chain(cases[0].figures.iter().map(|it| it.0)).map(Into::into).collect()];
    lines.extend(cases.iter().enumerate().map(|(case, it)| line(&it.name, &|run, index| run.figure(case, index))));
    if matches!(shape, Shape::Contest { .. }) {
        lines.push(line("Best other ÷ nodeweir", &Table::lead));
    }
    if !matches!(shape, Shape::Grid(_)) {
        lines = (0..lines[0].len()).map(|row| lines.iter().map(|line: &Vec<_>| line[row].clone()).collect()).collect();
    }

    let mut text = format!("# {title}\n\nWritten by `make bench`; see [the method](../performance.md). ");
    text += &match runs.len() {
        1 => "The figures are of one run.\n\n".into(),
        count => {
            format!("Each figure is the median of {count} runs, with the\nlowest and the highest in brackets.\n\n")
        }
    };
    for (number, line) in lines.iter().enumerate() {
        writeln!(text, "| {} |", line.join(" | ")).unwrap();
        text.extend((number == 0).then(|| format!("|{}\n", "---|".repeat(line.len()))));
    }
    println!("\n{text}");
    save(&format!("{file}.md"), text);
    if let Shape::Contest { charted: rows @ 1.. } = *shape {
        let median = |case, row| spread(&|run| run.figure(case, row)).unwrap().median();
        save(&format!("{file}.svg"), chart(title, cases, rows, median));
    }
}

/// Bars for the first `rows`, each row on its own linear scale.
fn chart(title: &str, columns: &[Column], rows: usize, figure: impl Fn(usize, usize) -> Figure) -> String {
    let mut body = format!("<text x='10' y='22' font-size='16' font-weight='bold'>{title}</text>\n");
    let mut y = 30;
    for row in 0..rows {
        y += 24;
        writeln!(body, "<text x='10' y='{y}' font-weight='bold'>{}</text>", columns[0].figures[row].0).unwrap();
        let longest = (0..columns.len()).map(|case| figure(case, row).size()).fold(0.0, f64::max);
        for (case, (column, colour)) in columns.iter().zip(["#0a7d55", "#8a94a6", "#b9c0cc"]).enumerate() {
            y += 18;
            let figure = figure(case, row);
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
    format!("<svg {head}>\n<rect width='100%' height='100%' fill='white'/>\n{body}</svg>\n")
}

fn save(name: &str, text: String) {
    let folder = project().join("docs/bench");
    std::fs::create_dir_all(&folder).and_then(|()| std::fs::write(folder.join(name), text)).unwrap();
}

//! One measurement, and the median of several with their spread.

use std::fmt;
use std::time::Duration;

#[derive(Clone, Copy)]
pub enum Figure {
    Time(Duration),
    Kibibytes(u64),
    Count(u64),
    Ratio(f64),
    /// From 0 to 1.
    Share(f64),
    /// `ratio` compares it with another contender.
    Compared {
        value: f64,
        unit: &'static str,
        ratio: f64,
    },
}

/// How the figures of one size are written.
struct Scale {
    factor: f64,
    decimals: usize,
    unit: &'static str,
}

impl Scale {
    fn number(&self, figure: Figure) -> String {
        format!("{:.*}", self.decimals, figure.size() * self.factor)
    }

    fn with_unit(&self, figure: Figure) -> String {
        format!("{} {}", self.number(figure), self.unit).trim_end().into()
    }
}

impl Figure {
    pub fn of_bytes(bytes: u64) -> Self {
        Self::Kibibytes(bytes.div_ceil(1024))
    }

    pub fn size(self) -> f64 {
        match self {
            Self::Time(time) => time.as_secs_f64(),
            Self::Kibibytes(count) | Self::Count(count) => count as f64,
            Self::Ratio(value) | Self::Share(value) | Self::Compared { value, .. } => value,
        }
    }

    fn scale(self) -> Scale {
        let (factor, decimals, unit) = match self {
            Self::Time(time) if time < Duration::from_micros(1) => (1e9, 0, "ns"),
            Self::Time(time) if time < Duration::from_micros(10) => (1e6, 2, "µs"),
            Self::Time(time) if time < Duration::from_millis(1) => (1e6, 0, "µs"),
            Self::Time(time) if time < Duration::from_secs(1) => (1e3, 1, "ms"),
            Self::Time(_) => (1.0, 2, "s"),
            Self::Kibibytes(count) if count < 1024 => (1.0, 0, "KiB"),
            Self::Kibibytes(_) => (1.0 / 1024.0, 1, "MiB"),
            Self::Count(_) => (1.0, 0, ""),
            Self::Ratio(ratio) => (1.0, [100.0, 2.0].into_iter().filter(|&bound| ratio < bound).count(), ""),
            Self::Share(_) => (100.0, 0, "%"),
            Self::Compared { unit, .. } => (1.0, 1, unit),
        };
        Scale { factor, decimals, unit }
    }

    fn ratio(self) -> Option<Self> {
        if let Self::Compared { ratio, .. } = self { Some(Self::Ratio(ratio)) } else { None }
    }
}

impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.scale().with_unit(*self))?;
        self.ratio().map_or(Ok(()), |ratio| write!(f, " ({ratio})"))
    }
}

/// One figure of each run, sorted.
pub struct Spread(Vec<Figure>);

impl Spread {
    /// `None` without figures.
    pub fn of(figures: impl IntoIterator<Item = Figure>) -> Option<Self> {
        let mut figures = Vec::from_iter(figures);
        figures.sort_by(|one, other| one.size().total_cmp(&other.size()));
        (!figures.is_empty()).then_some(Self(figures))
    }

    pub fn median(&self) -> Figure {
        self.0[self.0.len() / 2]
    }
}

impl fmt::Display for Spread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scale = self.median().scale();
        let [least, most] = [self.0[0], self.0[self.0.len() - 1]].map(|figure| scale.number(figure));
        f.write_str(&scale.with_unit(self.median()))?;
        if least != most {
            write!(f, " ({least}–{most})")?;
        }
        Self::of(self.0.iter().filter_map(|figure| figure.ratio()))
            .map_or(Ok(()), |ratios| write!(f, ", ratio {ratios}"))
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

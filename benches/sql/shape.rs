//! The row types.

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Shape {
    /// (int)
    Int,
    /// (int, float8)
    Narrow,
    /// 7 mixed columns
    Mixed,
    /// 32 int columns
    Wide32,
    /// 200 int columns
    Wide200,
}

impl Shape {
    pub fn title(self) -> &'static str {
        match self {
            Self::Int => "(int)",
            Self::Narrow => "(int, float8)",
            Self::Mixed => "7 mixed columns",
            Self::Wide32 => "32 int columns",
            Self::Wide200 => "200 int columns",
        }
    }

    /// A select list over the row number `n`. It starts with `id`, and then `v` if it has more.
    pub fn columns(self) -> String {
        let integers = |count| {
            (3..=count).map(|column| format!(", n + {column} AS c{column}")).collect::<String>()
        };
        let rest = match self {
            Self::Int => String::new(),
            Self::Narrow => ", random() AS v".to_owned(),
            Self::Mixed => ", random() AS v, n * 7::int8 AS big, md5(n::text) AS hash, \
                (n / 100.0)::numeric(12, 2) AS price, \
                timestamptz '2020-01-01' + n * interval '1 second' AS at, n % 2 = 0 AS flag"
                .to_owned(),
            Self::Wide32 => format!(", hashint4(n) AS v{}", integers(32)),
            Self::Wide200 => format!(", hashint4(n) AS v{}", integers(200)),
        };
        format!("n AS id{rest}")
    }
}

//! Extracts the user name and the password from Java's `sasl.jaas.config`.

/// Converts `…PlainLoginModule required username="u" password="p";` to the librdkafka properties `sasl.password` and
/// `sasl.username`. Returns `None` for any other login module or module option.
pub fn parse_jaas_config(text: &str) -> Option<Vec<(String, String)>> {
    let (login_module, rest) = text.trim().split_once(char::is_whitespace)?;
    let (_control_flag, mut rest) = rest.trim_start().split_once(char::is_whitespace)?;
    let mut properties = Vec::new();
    while let Some((name, after_name)) = rest.split_once('=') {
        let (value, after_value) = parse_option_value(after_name.trim_start())?;
        properties.push((format!("sasl.{}", name.trim()), value));
        rest = after_value;
    }
    properties.sort();
    let has_expected_options = properties.iter().map(|(name, _)| name).eq(["sasl.password", "sasl.username"]);
    let is_supported_module = login_module.ends_with("PlainLoginModule") || login_module.ends_with("ScramLoginModule");
    (is_supported_module && has_expected_options && matches!(rest.trim(), "" | ";")).then_some(properties)
}

/// Parses the quoted or unquoted value at the start of `text`, and returns it with the remaining text.
fn parse_option_value(text: &str) -> Option<(String, &str)> {
    let mut chars = text.chars();
    let Some(quote @ ('"' | '\'')) = chars.next() else {
        let end = text.find(|character: char| character == ';' || character.is_whitespace()).unwrap_or(text.len());
        return Some((text[..end].to_owned(), &text[end..]));
    };
    let mut value = String::new();
    loop {
        match chars.next()? {
            character if character == quote => return Some((value, chars.as_str())),
            '\\' => value.push(match chars.next()? {
                'n' => '\n',
                'r' => '\r',
                't' => '\t',
                escaped => escaped,
            }),
            character => value.push(character),
        }
    }
}

package placeholder

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/prometheus/prometheus/promql/parser"
	"github.com/prometheus/prometheus/util/strutil"
)

// Query fills in the placeholders of a PromQL query, which must stand inside its strings.
func (s Subject) Query(query string) (string, *Error) {
	if err := checkQuery(query); err != nil {
		return "", err
	}
	var filled strings.Builder
	var item, before parser.Item
	copied, lexer := 0, parser.Lex(query)
	for lexer.NextItem(&item); item.Typ != parser.EOF && item.Typ != parser.ERROR; lexer.NextItem(&item) {
		if item.Typ == parser.STRING && pattern.MatchString(item.Val) {
			escape := asText
			if before.Typ == parser.EQL_REGEX || before.Typ == parser.NEQ_REGEX {
				escape = asRegexp
			}
			text, _ := strutil.Unquote(item.Val) // the parser has read it
			text, err := s.expand(text, escape)
			if err != nil {
				return "", err
			}
			filled.WriteString(query[copied:item.Pos] + strconv.Quote(text))
			copied = int(item.Pos) + len(item.Val)
		}
		if item.Typ != parser.COMMENT {
			before = item
		}
	}
	return filled.String() + query[copied:], nil
}

func asRegexp(_ string, values []string) (string, *Error) {
	return "(?:" + joinEscaped(values, regexp.QuoteMeta, "|") + ")", nil
}

func asText(name string, values []string) (string, *Error) {
	if name == nodesName || name == podsName {
		return "", &Error{
			fmt.Sprintf("$%s is a list, and can only be matched as a regular expression", name),
			fmt.Sprintf(`write it as %s=~"$%s"`, strings.TrimSuffix(name, "s"), name),
		}
	}
	return values[0], nil
}

// checkQuery refuses a query that is malformed, or that returns a result whatever the data is.
func checkQuery(query string) *Error {
	// Whether the server has these switched on is for it to say.
	everything := parser.Options{EnableExperimentalFunctions: true, ExperimentalDurationExpr: true, EnableExtendedRangeSelectors: true, EnableBinopFillModifiers: true}
	expression, err := parser.NewParser(everything).ParseExpr(query)
	switch {
	case err != nil && strings.Contains(err.Error(), "'$'"):
		return &Error{fmt.Sprintf("invalid PromQL: %v", err), `put each placeholder in quotes, as in node=~"$nodes"`}
	case err != nil:
		return &Error{fmt.Sprintf("invalid PromQL: %v", err), "correct the query at that line and column of its own text"}
	case expression.Type() != parser.ValueTypeVector:
		return &Error{
			fmt.Sprintf("the query returns a %s, and must return an instant vector", parser.DocumentedType(expression.Type())),
			"write it as for an alert rule, such as rate(errors_total[5m]) > 1",
		}
	}
	if comparison, is := withoutParentheses(expression).(*parser.BinaryExpr); is && comparison.ReturnBool {
		return &Error{"with `bool`, the query returns series whether or not the comparison holds", "remove `bool`"}
	}
	return nil
}

func withoutParentheses(expression parser.Expr) parser.Expr {
	if outer, is := expression.(*parser.ParenExpr); is {
		return withoutParentheses(outer.Expr)
	}
	return expression
}

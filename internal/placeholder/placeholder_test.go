package placeholder_test

import (
	"testing"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/placeholder"
)

// No real name has such characters, so nothing but the escaping keeps them in their place.
var awkward = placeholder.Subject{Namespace: "home", DaemonSet: `a"} or up{b="`, Revision: `\n`, Step: "2/a&b=c", Nodes: []string{"a.b", "c|.*"}}

func TestValuesStayInsideTheirStrings(t *testing.T) {
	for query, want := range map[string]string{
		`up{ds="$daemonset"}`:                            `up{ds="a\"} or up{b=\""}`,
		"up{r='${revision}x', n=`$namespace`}":           `up{r="\\nx", n="home"}`,
		`up{node=~"$nodes:\\d+"}`:                        `up{node=~"(?:a\\.b|c\\|\\.\\*):\\d+"}`,
		"up{node!~ # $comment\n '$nodes'} # $another":    "up{node!~ # $comment\n \"(?:a\\\\.b|c\\\\|\\\\.\\\\*)\"} # $another",
		`label_replace(up, "a", "$1-$$x", "b", "(.*)$")`: `label_replace(up, "a", "$1-$x", "b", "(.*)$")`,
		`rate(up{a="é"}[5m]) > 0 and up{s="$step"}`:      `rate(up{a="é"}[5m]) > 0 and up{s="2/a&b=c"}`,
	} {
		if got, err := awkward.Query(query); got != want || err != nil {
			t.Errorf("%s:\nwant %s\ngot  %s (%v)", query, want, got, err)
		}
	}
}

func TestValuesStayInsideTheirPartOfAURL(t *testing.T) {
	const want = "https://h:1/2%2Fa&b=c/x?step=2%2Fa%26b%3Dc&nodes=a.b,c%7C.%2A"
	if got, err := awkward.URL("https://h:1/$step/x?step=${step}&nodes=$nodes"); err != nil || got.String() != want {
		t.Errorf("want %s\ngot  %s (%v)", want, got, err)
	}
}

package plan

import "testing"

func TestARequestKeepsItsReleasedForm(t *testing.T) {
	for text, want := range map[string]Request{
		"abort:0123":         {Verb: Abort, Revision: "0123"},
		"retry:0123::x":      {Verb: Retry, Revision: "0123", ID: "x"},
		"skip:0123:node:x":   {Verb: Skip, Revision: "0123", Node: "node", ID: "x"},
		"approve:0123:2/a:x": {Verb: Approve, Revision: "0123", Step: "2/a", ID: "x"},
		"undo:0123:4567:x":   {Verb: Undo, Revision: "0123", To: "4567", ID: "x"},
	} {
		if got := ParseRequest(text); got != want || got.String() != text {
			t.Errorf("%s: got %+v, which is written %s", text, got, got)
		}
	}
}

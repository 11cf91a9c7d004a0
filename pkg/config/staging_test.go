package config_test

import (
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/dsreadinesscontroller/ds-readiness-controller/internal/patch"
	"github.com/dsreadinesscontroller/ds-readiness-controller/pkg/config"
)

const staged = `
rollout:
  canarySelector: tier!=critical
  steps:
    - {nodes: 10%, soak: 30m}
    - {by: topology.kubernetes.io/zone, soak: 1h, approve: true}
  checks:
    - {name: errors, interval: 30s, prometheus: {url: "http://prometheus:9090", query: "up == 0"}}
    - {name: monitor, http: {url: "http://checker/agent"}}
  windows: [{days: [sunday, Fri-Sat], from: 9:00, to: 16:30, timeZone: Europe/Paris}]
  prePull: true
daemonSets:
  csi: {rollout: {canarySelector: "", canaryPer: [], steps: [{selector: pool=a}], checks: [], windows: [], prePull: false}}
`

func TestStagingAndItsOverrides(t *testing.T) {
	in := mustParse(t, files{"a": agent, "b": csi, "config.yaml": staged})
	got := []string{string(patch.JSON(in.DaemonSets[0].Rollout.Staging)), string(patch.JSON(in.DaemonSets[1].Rollout.Staging))}
	want := []string{
		`{"canarySelector":"tier!=critical","canaryPer":["kubernetes.io/arch"],` +
			`"steps":[{"nodes":"10%","soak":"30m0s"},{"by":"topology.kubernetes.io/zone","nodes":"100%","soak":"1h0m0s","approve":true}],` +
			`"checks":[{"name":"errors","interval":"30s","timeout":"10s","prometheus":{"url":"http://prometheus:9090","query":"up == 0"}},` +
			`{"name":"monitor","interval":"1m0s","timeout":"10s","http":{"url":"http://checker/agent"}}],` +
			`"windows":[{"days":[0,5,6],"from":32400000000000,"to":59400000000000,"timeZone":"Europe/Paris"}]}`,
		`{"canaryPer":null,"steps":[{"selector":"pool=a","nodes":"100%"}]}`,
	}
	if diff := cmp.Diff(want, got); diff != "" || !in.DaemonSets[0].Rollout.PrePull || in.DaemonSets[1].Rollout.PrePull {
		t.Errorf("(-want +got):\n%s", diff)
	}
}

func TestDefaultsThatAreSpelledOutChangeNothing(t *testing.T) {
	got := mustParse(t, settings("rollout: {canaryPer: [kubernetes.io/arch], steps: [], checks: [], windows: [], prePull: false}")).DaemonSets[0].Rollout
	if got != config.DefaultRollout() {
		t.Errorf("got %+v", got)
	}
}

func TestStagingThatCannotWorkIsRefused(t *testing.T) {
	query := func(text string) string {
		return "checks: [{name: a, prometheus: {url: 'http://p', query: '" + text + "'}}]"
	}
	for fields, want := range map[string]string{
		"steps:\n  - nodes: 50%\n  - nodes: 10%":                   "line 4, rollout.steps[1]: this step selects fewer nodes than step 1 before it; steps are cumulative",
		"steps: [{nodes: 5}, {nodes: 50%}, {nodes: 2}]":            "fewer nodes than step 1",
		"steps: [{by: zone}, {nodes: 50%}]":                        "fewer nodes than step 1",
		"steps: [{nodes: 100%}, {selector: a=b}]":                  "fewer nodes than step 1",
		"steps: [{soak: 1h}]":                                      "does not say which nodes",
		"steps: [{nodes: 0%}]":                                     "at least one node",
		"steps: [{nodes: 1, approve: }]":                           "steps[0].approve: this field has no value",
		"steps: [{selector: ''}]":                                  "the selector is empty",
		"steps: [{by: zone=a}]":                                    "invalid label key",
		"steps: {nodes: 1}":                                        "not a list of steps",
		"steps:\n  - selector: ! spot":                             "line 3: YAML drops a word",
		"canarySelector: !spot":                                    "YAML drops a word",
		"canarySelector: a=b\n  canaryNodes: 0":                    "no canary to select",
		"canaryPer: kubernetes.io/arch":                            "not a list",
		"windows: [{days: [Mon], timeZone: Europe/Pari}]":          `windows[0].timeZone: unknown time zone "Europe/Pari"; write its name`,
		"windows: [{days: [Mon], timeZone: Local}]":                "unknown time zone",
		"windows: [{days: [Mo]}]":                                  `unknown day "Mo"`,
		"windows: [{days: []}]":                                    "never opens",
		"windows: [{from: 9am, to: '16:00'}]":                      "invalid time of day",
		"windows: [{from: '09:00'}]":                               "both from and to",
		"windows: [{from: '09:00', to: '09:00'}]":                  "closes when it opens",
		"windows: [{timeZone: UTC}]":                               "does not say when",
		query("sum(up"):                                            "line 2, rollout.checks[0].prometheus.query: invalid PromQL: 1:7",
		query("up{node=~$nodes}"):                                  "put each placeholder in quotes",
		query(`up{node="$nodes"}`):                                 `write it as node=~"$nodes"`,
		query(`up{node="$node"}`):                                  "unknown placeholder $node",
		query("up[5m]"):                                            "returns a range vector",
		query("1"):                                                 "returns a scalar",
		query(`up{node=~"${nodes:regex}"}`):                        "unknown placeholder ${nodes:regex}",
		query(`up{node=~"${nodes"}`):                               "unknown placeholder ${nodes",
		"steps: [{selector: tier in (a,b)}]":                       "put that value in quotes",
		"checks: [{name: c, http: {url: 'http://monitor:99999'}}]": "port is out of range",
		query("((up > bool 0))"):                                   "remove `bool`",
		query("up > bool 0"):                                       "remove `bool`",
		query("up") + "\n  canaryNodes: 0":                         "would never be asked",
		"checks: [{name: a, prometheus: {url: 'http://p'}}]":       "has no query",
		"checks: [{name: a}]":                                      "exactly one of prometheus and http",
		"checks: [{http: {url: 'http://p'}}]":                      "has no name",
		"checks: [{name: a, http: {url: 'p:9090'}}]":               "invalid URL",
		"checks: [{name: a, http: {url: 'http://u:secret@p'}}]":    "put credentials in a Secret",
		"checks: [{name: a, http: {url: 'http://$step.p'}}]":       "the host has a placeholder",
		"checks: [&c {name: a, http: {url: 'http://p'}}, *c]":      "also named",
	} {
		if _, err := parse(settings("rollout:\n  " + fields)); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "secret") {
			t.Errorf("%s:\nwant an error with %q\ngot: %v", fields, want, err)
		}
	}
	for _, steps := range []string{"{nodes: 5}, {nodes: 1%}", "{selector: a=b}, {nodes: 1}", "{by: z, nodes: 1}, {by: z}", "{by: z}, {nodes: 100%, approve: true}"} {
		mustParse(t, settings("rollout: {steps: ["+steps+"]}"))
	}
}

func windowsOf(t *testing.T, list string) config.Windows {
	t.Helper()
	return mustParse(t, settings("rollout: {windows: ["+list+"]}")).DaemonSets[0].Rollout.Staged().Windows
}

// In Paris, 02:00 became 03:00 on 29 March 2026, and 03:00 became 02:00 on 25 October.
func TestWhenWindowsOpenAndClose(t *testing.T) {
	for list, want := range map[string][]string{
		"{days: [Fri], from: '22:00', to: '02:00'}":                         {"2026-03-27T12:00:00Z", "2026-03-27T22:00:00Z", "2026-03-28T02:00:00Z", "2026-04-03T22:00:00Z"},
		"{days: [Sat-Sun]}":                                                 {"2026-03-27T12:00:00Z", "2026-03-28T00:00:00Z", "2026-03-30T00:00:00Z"},
		"{from: '09:00', to: '12:00'}, {from: '11:00', to: '13:00'}":        {"2026-03-27T08:00:00Z", "2026-03-27T09:00:00Z", "2026-03-27T13:00:00Z"},
		"{from: '09:00', to: '16:00', timeZone: Europe/Paris}":              {"2026-03-28T07:00:00Z", "2026-03-28T08:00:00Z", "2026-03-28T15:00:00Z", "2026-03-29T07:00:00Z", "2026-03-29T14:00:00Z"},
		"{from: '02:30', to: '04:00', timeZone: Europe/Paris}":              {"2026-03-29T00:00:00Z", "2026-03-29T01:00:00Z", "2026-03-29T02:00:00Z"},
		"{days: [Sun], from: '02:10', to: '02:50', timeZone: Europe/Paris}": {"2026-03-23T00:00:00Z", "2026-04-05T00:10:00Z"},
		"{from: '01:00', to: '02:30', timeZone: Europe/Paris}":              {"2026-10-24T22:00:00Z", "2026-10-24T23:00:00Z", "2026-10-25T00:30:00Z", "2026-10-25T01:00:00Z", "2026-10-25T01:30:00Z"},
	} {
		windows := windowsOf(t, list)
		at, _ := time.Parse(time.RFC3339, want[0])
		var got []string
		for i := range want {
			if got = append(got, at.UTC().Format(time.RFC3339)); windows.Open(at) != (i%2 == 1) {
				t.Errorf("%s: at %s, open is %t", list, at, windows.Open(at))
			}
			at = windows.NextChange(at)
		}
		if diff := cmp.Diff(want, got); diff != "" {
			t.Errorf("%s (-want +got):\n%s", list, diff)
		}
	}
	if always := windowsOf(t, "{days: [Mon-Sun]}"); !always.NextChange(time.Now()).IsZero() {
		t.Error("a window that never closes has a next change")
	}
}

func TestNextChangeIsTheFirstMinuteWithTheOtherAnswer(t *testing.T) {
	chance := rand.New(rand.NewPCG(1, 1))
	for range 200 {
		var w config.Window
		if err := w.TimeZone.UnmarshalText([]byte([]string{"Europe/Paris", "America/Santiago", "Australia/Lord_Howe"}[chance.IntN(3)])); err != nil {
			t.Fatal(err)
		}
		w.From, w.Days = time.Duration(chance.IntN(8))*30*time.Minute, []time.Weekday{time.Weekday(chance.IntN(7)), time.Sunday}
		w.To = (w.From + time.Duration(1+chance.IntN(47))*30*time.Minute) % (24 * time.Hour)
		windows := config.Windows{w}
		start := time.Date(2026, time.March, 27, 0, chance.IntN(10*24*60), 0, 0, time.UTC)
		want := start
		for windows.Open(want) == windows.Open(start) {
			want = want.Add(time.Minute)
		}
		if got := windows.NextChange(start); !got.Equal(want) {
			t.Errorf("%s from %s: want %s, got %s", patch.JSON(w), start, want, got)
		}
	}
}
